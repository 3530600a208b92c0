"""What `quantize`, export and the checks ask of a target. `Writer` has what lowering asks."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qonnx_core.errors import QonnxError
from qonnx_core.graph.edits import first_input, is_op, operand
from qonnx_core.graph.functions import inline_functions
from qonnx_core.lowering.writer import Writer
from qonnx_core.parity.jitter import CodeError
from qonnx_core.targets.runtime import Runtime

INTEGER_OPERATORS = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")


class Target(Writer):
    # How to mend a model that breaks the rules.
    remedy = "constant scales and at most 8 bits"
    # The provider through which onnxruntime can run its files, other than the CPU's.
    provider: str | None = None
    # The Python package that brings that provider, if onnxruntime does not.
    provider_package: str | None = None
    needs_fixed_shapes = False
    # Whether it has no floats. Each layer's result is then rounded, and 16 bits are the most.
    rounds_every_result = False
    # Whether an activation's codes have to fit int8 when they are counted from zero's.
    needs_symmetric_codes = False
    # Otherwise a weight of few bits has levels on both sides of zero, which take one more to store.
    needs_a_zero_weight = False
    # Whether a dense convolution with 16-bit inputs runs in integers, a byte at a time.
    takes_two_bytes = False
    # Whether a layer runs in integers on inputs whose range is found on each call.
    rounds_as_it_runs = False
    # Whether the check runs the very kernels that will run the file, and so can name them.
    is_checked_on_its_own_kernels = False
    # Otherwise that optimizer has no say in what the file means: it is checked as written.
    is_optimized_by_onnxruntime = True
    # Whether export judges the file as on a CPU that never saturates, on any CPU.
    assumes_exact_sums = False

    def needs_reduced_range(self, is_precise: bool = False) -> bool:
        """Whether `quantize` has to keep an 8-bit layer from saturating, by giving up a bit."""
        return False

    def require_layer(
        self, weight_bits: int, input_bits: int, is_dynamic: bool, has_fixed_range: bool
    ) -> None:
        """Refuse such a layer in `quantize`. A float input has 0 bits."""

    def require_activation(self, description: str, bits: int, signed: bool) -> None:
        """Refuse a quantizer that the model brings along to `quantize`."""

    def installed_runtime(self) -> Runtime | None:
        """Its own, if that is here and is no provider of onnxruntime."""
        return None

    def code_error(self, quantize: ir.Node) -> CodeError:
        """How far its own arithmetic may move the codes of this Q, beyond a rounding."""
        return CodeError()

    def as_simulated(self, model: ir.Model) -> ir.Model:
        """The file without any quantizer that `finish` added, and the model does not have."""
        return model

    def saturation_warnings(self, graph: ir.Graph) -> tuple[str, ...]:
        return ()

    def broken_rules(self, node: ir.Node) -> Iterator[str]:
        """Each reason why the runtime cannot run `node` as it stands."""
        return iter(())

    def violations(self, model: ir.Model) -> list[tuple[str, str]]:
        """The name of each node that breaks a rule, and why. Functions must be inlined."""
        return [
            (node.name or str(node.outputs[0].name), reason)
            for node in model.graph.all_nodes()
            if (reason := next(self.broken_rules(node), None))
        ]

    def violations_in_file(self, model: ir.Model) -> list[tuple[str, str]]:
        """The same for a model as it is stored, which is not changed."""
        inline_functions(model := model.clone())
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        return self.violations(model)

    def require_rules(self, model: ir.Model) -> None:
        """Refuse an exported model that breaks a rule."""
        if broken := self.violations_in_file(model):
            rows = "".join(f"\n  {node}: {reason}" for node, reason in broken[:5])
            raise QonnxError(
                f"{self.name} cannot run {len(broken)} nodes of this model exactly, so nothing was "
                f'saved. Quantize the float model with target="{self.name}", or give these '
                f"quantizers {self.remedy}.{rows}"
            )

    def _cannot_have(self, problem: str) -> QonnxError:
        return QonnxError(f"A model for {self.name} cannot have {problem}.")

    def _require_eight_bits(self, bits: int) -> None:
        if bits > 8:
            raise self._cannot_have('more than 8 bits. Use 8, or the mode "float" for that layer')


def code_type(node: ir.Node) -> ir.DataType | None:
    """That of a Q or a DQ. For any other node, None."""
    if not is_op(node, "QuantizeLinear", "DequantizeLinear"):
        return None
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else first_input(node)
    return (operand(node, 2) or codes).dtype or ir.DataType.UINT8
