"""Drawn models go through quantize and export. Each is right, or refused or warned of truly.

`DRAWN_MODELS=300 pytest` draws that many.
"""

import random
import re
import warnings

import numpy as np
import onnxruntime as ort
import pytest
import torch

from drawn_models import MASKED, DrawnModel
from qonnx_runtime import QonnxError, Session
from qonnx_torch import export_quantized, quantize, validate_parity

AXIS_NAMES = {0: "batch", 2: "height", 3: "width"}
ABOUT_SIZES = "size|batch|height|width"


def noise_share(actual, expected):
    """The squared error over the variance, with masked values left aside."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    is_kept = expected != MASKED
    assert ((actual != MASKED) == is_kept).all()
    return np.mean((actual - expected)[is_kept] ** 2) / max(expected[is_kept].var(), 1e-12)


def with_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return call(), " ".join(str(w.message) for w in caught if w.category is UserWarning)


def drawn_shapes(model, seed):
    """Each axis goes up to ten times the example's size, but not all at once."""
    draw = random.Random(seed)
    for large in (0, 2, 3, draw.choice(model.axes), None):
        limits = [size * (10 if axis == large else 2) for axis, size in enumerate(model.shape)]
        yield [
            draw.choice([1, *draw.choices(range(1, limit + 1), k=5)])
            if axis in model.axes
            else size
            for axis, (size, limit) in enumerate(zip(model.shape, limits, strict=True))
        ]


@pytest.mark.slow
@torch.no_grad()
def test_right_or_said_why_not(drawn_seed):
    model = DrawnModel(drawn_seed)
    data = model.inputs((8, *model.shape[1:]))
    qmodel, said = with_warnings(
        lambda: quantize(model, [data], weight_bits=model.bits, verbose=False)
    )
    is_ruined = max(map(noise_share, qmodel(data), model(data))) > 0.5
    assert "SQNR" in said or not is_ruined

    shapes = ({axis: AXIS_NAMES[axis] for axis in model.axes},) if model.axes != [0] else None
    example = model.inputs(model.shape)
    try:
        result, said = with_warnings(
            lambda: export_quantized(qmodel, (example,), dynamic_shapes=shapes, verbose=False)
        )
    except QonnxError as error:
        refusal = str(error)
    else:
        return check_at_other_sizes(model, qmodel, result, said, drawn_seed)
    assert model.depends_on_sizes, refusal
    assert "dynamic_shapes" in refusal
    # The remedy is to leave the axis out.
    export_quantized(qmodel, (example,), dynamic_shapes={}, verbose=False)


def check_at_other_sizes(model, qmodel, result, said, seed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    plain = ort.InferenceSession(result.model.SerializeToString(), options)
    ours, checked = Session(result.model, threads=1), None
    declared = plain.get_inputs()[0].shape
    if any(isinstance(declared[axis], int) for axis in model.axes):
        assert model.depends_on_sizes
        assert "fixed" in result.summary
    for shape in drawn_shapes(model, seed):
        x = model.inputs(
            [f if isinstance(f, int) else n for f, n in zip(declared, shape, strict=True)]
        )
        try:
            expected = qmodel(x)
        except RuntimeError:
            continue  # The model itself takes no such size.
        try:
            actual = plain.run(None, {"x": x.numpy()})
        except Exception:
            assert model.depends_on_sizes, shape
            assert re.search(ABOUT_SIZES, said), shape
            continue
        # A rounding tie moves a few codes by a step. Another path moves most of them far.
        assert max(map(noise_share, actual, expected)) < 0.02, shape
        for a, b in zip(ours.run(x.numpy()), actual, strict=True):
            np.testing.assert_array_equal(a, b)
        checked = x
    if checked is not None:
        validate_parity(qmodel, result.model, (checked,)).assert_ok()
