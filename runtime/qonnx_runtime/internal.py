"""What qonnx_torch needs of onnxruntime. It is not public, and may change in any release."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from qonnx_core.formats.external_data import weight_bytes
from qonnx_core.formats.loading import ModelSource
from qonnx_core.formats.record import Record
from qonnx_core.graph.interface import TensorInfo
from qonnx_core.graph.layers import rounds_in_blocks
from qonnx_core.parity.report import ParityReport
from qonnx_core.targets.target import Target
from qonnx_runtime._backends.cpu import signed_weights
from qonnx_runtime._backends.cuda.provider import require_device
from qonnx_runtime._gains import Gains, measure_gains
from qonnx_runtime._parity.engine import Judge, judge_all
from qonnx_runtime._parity.runners import Runners
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._stock import kernels_of, optimize

__all__ = [
    "Gains",
    "Judge",
    "count_kernels",
    "export_judge",
    "judge_file",
    "kernels_of",
    "measure_gains",
    "require_device",
    "require_inputs",
]


def export_judge(model: ir.Model, target: Target, is_large: bool) -> Judge:
    """It judges the file as it will run on its target, which need not be a CPU like this one."""
    assume_vnni = target.assumes_exact_sums and bool(signed_weights.cpu_hazards())
    # Weights in blocks stay packed in a session, and take long to open.
    is_packed = 2 * _bytes_in_blocks(model) > weight_bytes(model)
    return Judge(model, Runners(assume_vnni=assume_vnni, keeps_sessions=is_packed or not is_large))


def _bytes_in_blocks(model: ir.Model) -> int:
    weights = {node.inputs[1] for node in model.graph if rounds_in_blocks(node)}
    return sum(x.const_value.nbytes for x in weights if x is not None and x.const_value is not None)


def judge_file(
    source: ModelSource, records: Iterable[Record], device: str, same_bits: bool = True
) -> ParityReport:
    """As the file runs on this machine."""
    return judge_all(source, records, Runners(device, same_bits=same_bits))


def require_inputs(declared: Sequence[TensorInfo], tensors: Sequence[Any]) -> None:
    """Refuse tensors that a session on the file would refuse."""
    bind(declared, tensors, {})


def count_kernels(model: ir.Model) -> Counter[str]:
    """The operators of the graph that a plain session runs."""
    return Counter(node.op_type for node in optimize(model).graph.all_nodes())
