"""Each integer layer alone on the GPU: its bits, and its time beside onnxruntime's float layers."""

import functools
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qonnx_core.graph.edits import as_attributes, constant
from qonnx_core.text import as_table
from qonnx_core.timing import Run, median_times
from qonnx_runtime._backends.cuda.plan import rewrite_for_cuda
from qonnx_runtime._backends.library import KERNEL_DOMAIN, options_with_kernels
from qonnx_runtime._session import binding
from qonnx_runtime._stock import (
    CPU,
    NO_OPTIMIZATION,
    Providers,
    open_session,
    run_by_name,
    run_exposing,
)

_LAYERS = ("IntegerConv", "IntegerMatMul", "DynamicConv", "DynamicMatMul", "BlockLinear")
_FLOATS = ("float32", "float16")
# A run has this many copies of its layer, since starting it takes as long as a small one.
_COPIES = 16
_AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER")
_Arrays = Sequence[np.ndarray]


def gpu_name(gpu: int) -> str:
    """With its compute capability and its driver."""
    if shutil.which("nvidia-smi") is None:
        return f"GPU {gpu}"
    query = "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"
    listed = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
    # CUDA may count the GPUs in another order.
    return "; ".join(dict.fromkeys(listed.splitlines())) or f"GPU {gpu}"


def measure_layers(
    model: ir.Model, feeds: Mapping[str, np.ndarray], providers: Providers, gpu: int, seconds: float
) -> list[dict[str, Any]]:
    """Each gets the input that it has on the CPU, whose kernels have the same names."""
    planned = rewrite_for_cuda(model, options_with_kernels(), [CPU]).model
    layers = [
        n for n in planned.graph if n.domain == KERNEL_DOMAIN and n.op_type.startswith(_LAYERS)
    ]
    exposed = [x for node in layers for x in (*node.inputs, *node.outputs) if x and x.producer()]
    seen = run_exposing(planned, feeds, exposed, options=options_with_kernels())
    seen |= {x: feeds[str(x.name)] for x in planned.graph.inputs if x.name in feeds}
    rows = []
    for node in layers:
        arrays = [np.asarray(seen[x] if x in seen else constant(x)) for x in node.inputs if x]
        are_fed, expected = [x in seen for x in node.inputs], seen[node.outputs[0]]
        ours = _opened(node, arrays, are_fed, expected.dtype, providers)
        runs = {"ours": _bound_run(*ours, gpu)}
        for dtype in map(np.dtype, _FLOATS):
            twin, operands = _float_twin(node, arrays, dtype)
            runs[dtype.name] = _bound_run(
                *_opened(twin, operands, [True, False], dtype, providers), gpu
            )
        results = run_by_name(*ours).values()
        row: dict[str, Any] = {
            "name": node.name,
            "kernel": node.op_type,
            "input": list(arrays[0].shape),
        }
        row["same_bits"] = all(np.array_equal(y, expected, equal_nan=True) for y in results)
        times = median_times(runs, seconds / len(layers))
        rows.append(row | {f"{name}_ms": 1e3 * time / _COPIES for name, time in times.items()})
    return rows


def as_text(rows: list[dict[str, Any]]) -> str:
    keys = [f"{name}_ms" for name in ("ours", *_FLOATS)]
    total = {key: sum(row[key] for row in rows) for key in keys}
    total |= {"name": "in all", "kernel": "", "input": []}
    total["same_bits"] = all(row["same_bits"] for row in rows)
    cells = [
        (
            *(row["name"], row["kernel"], "x".join(map(str, row["input"]))),
            *("yes" if row["same_bits"] else "NO", f"{row['ours_ms']:.4f}"),
            *(f"{row[key] / row['ours_ms']:.2f}x" for key in keys[1:]),
        )
        for row in (*rows, total)
    ]
    heads = "layer", "kernel", "input", "CPU's bits", "ms", *(f"against {name}" for name in _FLOATS)
    return as_table(heads, cells)


def _float_twin(node: ir.Node, arrays: _Arrays, dtype: np.dtype) -> tuple[ir.Node, _Arrays]:
    """A bare Conv or MatMul of the same sizes, and its two operands."""
    (x, weights, *_), get = arrays, node.attributes.get_int
    if get("takes_words"):
        x = x[..., ::2]
    if node.op_type == "BlockLinear":
        weights = np.resize(weights, (x.shape[-1], weights.shape[1]))
    twin = ir.Node("", "MatMul", [])
    if "Conv" in node.op_type:
        x = x if get("channels_first") else np.moveaxis(x, -1, 1)
        padding = _AUTO_PADS[get("same_padding", 0)]
        names = "group", "strides", "dilations", *["pads"] * (padding == "NOTSET")
        settings = {name: node.attributes[name].value for name in names} | {"auto_pad": padding}
        twin = ir.Node("", "Conv", [], as_attributes(settings))
    return twin, [np.ascontiguousarray(each / 256, dtype) for each in (x, weights)]


def _opened(
    node: ir.Node, arrays: _Arrays, are_fed: Sequence[bool], result: np.dtype, providers: Providers
) -> tuple[ort.InferenceSession, dict[str, np.ndarray]]:
    """A session on copies of `node`, side by side, and its inputs."""
    opsets = {"": 21, KERNEL_DOMAIN: 1}
    graph, feeds = ir.Graph([], [], nodes=[], opset_imports=opsets, name="layer"), {}
    inputs = [ir.val(f"x{i}", ir.DataType.from_numpy(x.dtype)) for i, x in enumerate(arrays)]
    for value, array, is_fed in zip(inputs, arrays, are_fed, strict=True):
        if is_fed:
            graph.inputs.append(value)
            feeds[str(value.name)] = array
        else:
            value.const_value = ir.tensor(array)
            graph.register_initializer(value)
    for index in range(_COPIES):
        y = ir.val(f"y{index}", ir.DataType.from_numpy(result))
        graph.append(ir.Node(node.domain, node.op_type, inputs, node.attributes, outputs=[y]))
        graph.outputs.append(y)
    model, options = ir.Model(graph, ir_version=10), options_with_kernels()
    return open_session(model, options, providers, graph_optimization_level=NO_OPTIMIZATION), feeds


def _bound_run(session: ort.InferenceSession, feeds: dict[str, np.ndarray], gpu: int) -> Run:
    """It copies nothing, and waits for the GPU."""
    move = ort.OrtValue.ortvalue_from_numpy
    on_gpu = {name: move(x, binding.GPU_MEMORY, gpu) for name, x in feeds.items()}
    outputs = dict.fromkeys(y.name for y in session.get_outputs())
    run = functools.partial(binding.run_bound, session, on_gpu, outputs, gpu)
    run()
    return run
