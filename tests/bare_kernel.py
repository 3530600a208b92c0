"""Run a case of kernel_cases/ in onnxruntime. It needs no PyTorch."""

import onnx
import onnxruntime as ort
from onnx import helper

from qonnx_runtime import library_path


def bare_kernel(case):
    """One node of our domain, in a plain session that has only been given the library."""
    names = [f"x{place}" for place in range(len(case.inputs))]
    # The other inputs are constants.
    fed = {"GatherChannels": 3, "Formula": 1, "FormulaToCodes": 1}.get(case.op, 0)
    kinds = [helper.np_dtype_to_tensor_dtype(x.dtype) for x in (case.inputs[fed], case.expected)]
    results = ["y", "scale", "zero"] if case.op == "DynamicCodes" else ["y"]
    graph = helper.make_graph(
        [helper.make_node(case.op, names, results, domain="qonnx_kernels", **case.attributes)],
        "g",
        [helper.make_tensor_value_info(names[fed], kinds[0], None)],
        [helper.make_tensor_value_info("y", kinds[1], None)],
        [onnx.numpy_helper.from_array(x, f"x{i}") for i, x in enumerate(case.inputs) if i != fed],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("qonnx_kernels", 1)]
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 2
    options.register_custom_ops_library(library_path())
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = ort.InferenceSession(proto.SerializeToString(), options, enable_fallback=False)
    return session.run(None, {names[fed]: case.inputs[fed]})[0]
