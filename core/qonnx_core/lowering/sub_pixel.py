"""Write a ConvTranspose as a sub-pixel convolution, since onnxruntime has no integer kernel for it.

With a stride s, each of the s * s phases of the result is a plain convolution with every s-th tap
of the kernel. One Conv computes them all as channels, and a DepthToSpace interleaves those.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder


class SubPixelForm:
    """For a node that passes `has_sub_pixel_form`, with a weight of this shape."""

    def __init__(self, node: ir.Node, shape: tuple[int, ...]) -> None:
        get, kernel = node.attributes.get_ints, np.array(shape[2:])
        self._builder = Builder(node, f"{node.name}.sub_pixel")
        self._channels, self._stride = shape[:2], get("strides", [1])[0]
        stride = self._stride
        self._taps = taps = -(-kernel // stride)
        before, after = np.reshape(get("pads", [0] * 4), (2, 2))
        # Zeros fill the kernel up to whole strides: in front, where that saves a crop.
        spare, wanted = taps * stride - kernel, -before % stride
        leading = np.where(wanted <= spare, wanted, 0)
        self._zeros = np.stack([leading, spare - leading])
        # What to crop from the result of a full convolution. Less padding crops whole strides.
        crops = self._zeros + np.stack([before, after - get("output_padding", [0, 0])])
        self._pads = (taps - 1 - crops // stride).clip(min=0)
        self._crops = crops - (taps - 1 - self._pads) * stride

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of the Conv."""
        return {"kernel_shape": self._taps.tolist(), "pads": self._pads.ravel().tolist()}

    def for_each_phase(self, by_channel: np.ndarray) -> np.ndarray:
        """One number for all channels stays one."""
        is_shared = by_channel.size < self._channels[1]
        return by_channel if is_shared else np.tile(by_channel, self._stride**2)

    def weight(self, codes: ir.Value, zero_point: np.integer) -> ir.Value:
        """The Conv's. The file keeps PyTorch's layout, and runtimes fold these nodes at load."""
        (inputs, outputs), stride, (rows, columns) = self._channels, self._stride, self._taps
        builder = self._builder
        if self._zeros.any():
            pads = self._integers("pads", np.pad(self._zeros, ((0, 0), (2, 0))))
            codes = builder.node("Pad", "Pad", [codes, pads, builder.constant("zero", zero_point)])
        split = self._integers("split", [inputs, outputs, rows, stride, columns, stride])
        codes = builder.node("split.Reshape", "Reshape", [codes, split])
        codes = builder.node("Transpose", "Transpose", [codes], perm=[3, 5, 1, 0, 2, 4])
        joined = self._integers("joined", [stride**2 * outputs, inputs, rows, columns])
        codes = builder.node("joined.Reshape", "Reshape", [codes, joined])
        if rows * columns > 1:
            bounds = self._slice("flip", [-1, -1], -1 - self._taps, step=-1)
            codes = builder.node("flip.Slice", "Slice", [codes, *bounds])
        return codes

    def to_pixels(self, phases: ir.Value, grid: tuple[ir.Value, ...] = ()) -> ir.Value:
        """From the Conv's result. Given a scale and a zero point, each step moves their codes."""
        builder, result = self._builder, phases
        for op_type, operands, attributes in self._moves():
            for step in ("QuantizeLinear", "DequantizeLinear") if grid else ():
                result = builder.node(f"{op_type}.{step}", step, [result, *grid])
            result = builder.node(op_type, op_type, [result, *operands], **attributes)
        return result

    def _moves(self) -> Iterator[tuple[str, list[ir.Value], dict[str, Any]]]:
        if self._stride > 1:
            yield "DepthToSpace", [], {"blocksize": self._stride, "mode": "DCR"}
        if self._crops.any():
            starts, after = self._crops
            ends = np.where(after, -after, np.iinfo(np.int64).max)
            yield "Slice", self._slice("crop", starts, ends, step=1), {}

    def _slice(self, role: str, starts: Any, ends: Any, step: int) -> list[ir.Value]:
        operands = {"starts": starts, "ends": ends, "axes": [2, 3], "steps": [step, step]}
        return [self._integers(f"{role}.{name}", numbers) for name, numbers in operands.items()]

    def _integers(self, role: str, numbers: Any) -> ir.Value:
        return self._builder.constant(role, np.array(numbers, np.int64).ravel())
