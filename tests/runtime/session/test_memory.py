"""`Session` from many threads, and on the caller's own memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers import run_stock
from qdq import Qdq, mobile_net, noise
from qonnx_runtime import QonnxError, Session


@pytest.fixture(scope="module")
def session():
    return Session(mobile_net(), threads=2)


def test_many_threads_share_a_session(session):
    inputs = [noise(1, 3, 30 + 7 * i, 90, seed=i) for i in range(8)]
    expected = [run_stock(mobile_net(), x)[0] for x in inputs]

    def run(index):
        x, y = inputs[index % 8], np.empty_like(expected[index % 8])
        session.run_into([y], x)
        return all(np.array_equal(each, expected[index % 8]) for each in (y, *session.run(x)))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, range(200)))


def test_results_go_into_arrays_and_tensors(session):
    x, batch, tensor = (
        noise(1, 3, 8, 8),
        np.zeros((3, 5, 4, 4), np.float32),
        torch.zeros(1, 5, 4, 4),
    )
    session.run_into([batch[1:2]], np.asfortranarray(x))
    session.run_into([tensor], **{session.inputs[0].name: x})
    np.testing.assert_array_equal(batch[1:2], session.run(x)[0])
    np.testing.assert_array_equal(tensor, batch[1:2])
    assert not batch[::2].any()


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([], "an array for each"),
        ([np.zeros((1, 5, 4, 4))], "got float64"),
        ([np.zeros((1, 5, 4, 4), "f4", order="F")], "C order"),
        ([np.broadcast_to(np.zeros((1, 5, 4, 4), "f4"), (1, 5, 4, 4))], "writable"),
        ([np.zeros((1, 6, 4, 4), "f4")], "got shape"),
        ([np.zeros((1, 5, 4, 3), "f4")], r"\[1, 5, 4, 3\]"),
        ([[0.0]], "an array or a tensor"),
    ],
)
def test_unfit_outputs(session, outputs, message):
    with pytest.raises(QonnxError, match=message):
        session.run_into(outputs, noise(1, 3, 8, 8))


def test_an_output_may_not_overlap_an_input():
    g, x = Qdq(), noise(9)
    with pytest.raises(QonnxError, match="overlaps"):
        Session(g.model(g.op("Neg", g.input(8)))).run_into([x[1:]], x[:8])


def test_outputs_that_no_node_writes_are_filled_too():
    g, x, outputs = Qdq(), noise(4), [np.zeros(4, "f4") for _ in range(2)]
    Session(g.model(g.input(4), g.op("Neg", np.ones(4, "f4")))).run_into(outputs, x)
    np.testing.assert_array_equal(outputs, [x, [-1] * 4])
