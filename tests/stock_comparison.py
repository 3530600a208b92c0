"""Run a file in `Session` and in stock onnxruntime, with the same threads."""

from collections import Counter

import numpy as np
import onnxruntime as ort

from qonnx_runtime import Session


def compared(proto, calls, threads=1, same_bits=True):
    """Our kernels. Without `same_bits`, the results are within 1e-5 of their largest."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    stock = ort.InferenceSession(proto.SerializeToString(), options)
    session = Session(proto, threads=threads, same_bits=same_bits)
    for inputs in calls:
        feeds = {info.name: x for info, x in zip(stock.get_inputs(), inputs, strict=True)}
        for ours, wanted in zip(session.run(feeds), stock.run(None, feeds), strict=True):
            assert len(np.unique(wanted)) >= min(4, wanted.size)
            if same_bits:
                assert (ours.shape, ours.tobytes()) == (wanted.shape, wanted.tobytes())
            else:
                np.testing.assert_allclose(ours, wanted, 0, 1e-5 * abs(wanted).max(initial=0))
    return Counter(session.kernels.values())
