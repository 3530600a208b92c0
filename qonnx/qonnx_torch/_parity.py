"""`validate_parity`: record what PyTorch computes, and judge a file against it."""

import warnings
from collections.abc import Mapping
from typing import Any

from qonnx_runtime._inputs import bind, describe_inputs
from qonnx_runtime._loading import ModelSource, load_model
from qonnx_runtime._manifest import Manifest
from qonnx_runtime._parity.engine import judge
from qonnx_runtime._parity.report import ParityReport
from qonnx_torch._capture.axes import Axis
from qonnx_torch._capture.reference import Exportable, Reference, plain_settings
from qonnx_torch._record.tracing import trace


def validate_parity(
    model: Exportable, f: ModelSource, args: Any = None, *, kwargs: Mapping[str, Any] | None = None
) -> ParityReport:
    """Check a file from `export_quantized` against `model` in eval mode, layer by layer.

    Each layer is fed PyTorch's own values. Its codes may then differ by one step at most, and
    only where a value lay next to a rounding boundary.

    Args:
        model: The model that was exported. It is not changed.
        f: The path of the file, its bytes, or an `onnx.ModelProto`.
        args: Inputs, as a tuple.
        kwargs: Inputs by keyword.

    Returns:
        `.ok`, and `.layers` with a row for each quantized tensor and output. It prints as a table.
    """
    exported = load_model(f)
    declared, manifest = describe_inputs(exported), Manifest.read(exported) or Manifest()
    with plain_settings():
        reference = Reference(model, args, kwargs)
        bind(declared, reference.inputs.tensors, {})
        # What is constant, and so what counts as a weight, depends on which sizes are fixed.
        axes: dict[str, Axis] = {}
        for index, info in enumerate(declared):
            for number, size in enumerate(info.shape or ()):
                if isinstance(size, str):
                    axes.setdefault(size, Axis(size)).dimensions.append((index, number))
        record = trace(
            reference, list(axes.values()), exact=manifest.exact, other_sizes=False
        ).example
    for caution in reference.cautions:
        warnings.warn(caution, stacklevel=2)
    return judge(f, record)
