"""Run a file in `Session` and in stock onnxruntime, with the same threads."""

import math
from collections import Counter

import numpy as np
import onnxruntime as ort

from qonnx_core.formats.loading import load_model
from qonnx_runtime import Session
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.inference.tensors import infer_tensors
from qonnx_runtime._backends.rewriting import flatten
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session, optimize, run_by_name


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


def assert_true_shapes(proto, calls):
    """Each tensor has the type and the shape that we infer."""
    flatten(model := load_model(proto))
    graph = (model := optimize(model)).graph
    infer_tensors(graph)
    values = [y for node in graph for y in node.outputs if y.name]
    claims = {x.name: (x.dtype, sizes_of(x)) for x in (*graph.inputs, *values) if x.shape}
    graph.outputs.extend(y for y in values if y.shape and not y.is_graph_output())
    for y in values:
        y.shape = None
    # NumPy has no type for the narrowest codes.
    for y in [y for y in graph.outputs if y.dtype and y.dtype.numpy().isbuiltin != 1]:
        graph.outputs.remove(y)
    session = open_session(model, graph_optimization_level=NO_OPTIMIZATION)
    for feeds in calls:
        arrays, symbols, products = feeds | run_by_name(session, feeds), {}, []
        for name in claims.keys() & arrays.keys():
            (dtype, sizes), array = claims[name], arrays[name]
            assert (dtype.numpy(), len(sizes)) == (array.dtype, array.ndim), name
            for size, real in zip(map(str, sizes), array.shape, strict=True):
                assert symbols.setdefault(size, real) == real, name
                products.append((name, size.split("*"), real))
        for name, factors, real in products:
            numbers = [int(n) if n.isdigit() else symbols.get(n) for n in factors]
            assert None in numbers or math.prod(numbers) == real, name
