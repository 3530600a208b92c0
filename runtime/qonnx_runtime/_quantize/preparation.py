"""Bring a float file, as any tool wrote it, to the one form that the reader knows."""

import itertools

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes import common

from qonnx_core.errors import QonnxError
from qonnx_core.formats.loading import require_source
from qonnx_core.formats.soundness import check_numbers
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.layers import INTEGER_LAYERS
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._quantize.folding import fold_into_layers
from qonnx_runtime._quantize.newer_forms import to_older_forms
from qonnx_runtime._quantize.opsets import FIRST_OPSET, at_opset, unwrap_softmaxes
from qonnx_runtime._quantize.unfusing import unfuse
from qonnx_runtime._quantize.upsampling import split_into_phases
from qonnx_runtime._stock import optimize

_QUANTIZED = (
    *INTEGER_LAYERS,
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"),
    *("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QAttention"),
    *("Quant", "IntQuant", "BipolarQuant"),
)
# They rename layers, and wrap products over more than two axes in Reshapes.
_LEFT_TO_US = ("MatMulAddFusion", "MatMul_BatchNormalization_Fusion")
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def clean(model: ir.Model) -> ir.Model:
    """In float32, with its weights as constants and a name of its own for each node.

    This edits `model`. Its inputs and its outputs stay as they are.
    """
    inline_functions(require_source(model))
    if found := next((n for n in model.graph.all_nodes() if n.op_type in _QUANTIZED), None):
        raise QonnxError(
            f"The file is quantized already: it has a {found.op_type}. Pass the float file that it "
            "came from."
        )
    _name_nodes(model.graph)
    # Old exporters list every weight as an input too.
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model.ir_version = max(model.ir_version, 4)
    check_numbers(model)
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        # Shapes from the exporter's example are often not those of other inputs.
        value.shape = _open_shape(value.shape) if value in model.graph.outputs else None
    for value in model.graph.inputs:
        value.shape = _open_shape(value.shape)
    _widen_halves(model.graph)
    return model


def prepare(model: ir.Model, opset: int, example: Feeds | None) -> tuple[ir.Model, str]:
    """A copy of a clean model at `opset` or its own newer one, with constants computed and folded.

    Where that opset would change it, it has an older one, and the text says why.
    """
    shapes, obstacle = {v.name: v.shape for v in (*model.graph.inputs, *model.graph.outputs)}, ""
    for value in (source := model.clone()).graph.outputs:
        value.shape = value.shape if value.producer() is None else None
    try:
        source = at_opset(source, opset, example)
    except QonnxError as error:
        obstacle = str(error)
        try:
            source = at_opset(source, FIRST_OPSET, example)
        except QonnxError as error:
            raise QonnxError(
                f"Quantizers need opset {FIRST_OPSET} or newer, and {error}. Export it again."
            ) from error
    unfuse(source.graph)
    to_older_forms(source.graph)
    _name_nodes(source.graph)
    common.NameFixPass()(source)

    basic = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    result = optimize(source, without=_LEFT_TO_US, graph_optimization_level=basic)
    common.RemoveUnusedOpsetsPass()(result)
    common.LiftSubgraphInitializersToMainGraphPass()(result)
    _name_nodes(result.graph)
    split_into_phases(result.graph)
    common.NameFixPass()(result)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(result)
    unwrap_softmaxes(result.graph)
    fold_into_layers(result.graph)
    common.RemoveUnusedNodesPass()(result)
    common.NameFixPass()(result)
    for value in (*result.graph.inputs, *result.graph.outputs):
        value.shape = value.shape if shapes[value.name] is None else shapes[value.name]
    result.metadata_props.update(model.metadata_props)
    result.doc_string, result.model_version = model.doc_string, model.model_version
    return result, obstacle


def _name_nodes(graph: ir.Graph) -> None:
    """Two branches often have the same names."""
    seen = set[str]()
    for node in graph.all_nodes():
        name = node.name or node.outputs[0].name or node.op_type
        others = (f"{name}_{number}" for number in itertools.count(2))
        node.name = next(each for each in itertools.chain([name], others) if each not in seen)
        seen.add(node.name)


def _open_shape(shape: ir.Shape | None) -> ir.Shape | None:
    """Paddle writes -1 or "?" for a dynamic axis. ONNX would take two "?" to be equal."""
    if shape is None:
        return None
    sizes = (size if isinstance(size, int) else size.value for size in shape)
    return ir.Shape([None if size in (-1, "?") else size for size in sizes])


def _widen_halves(graph: ir.Graph) -> None:
    """Integer kernels take float32 scales. Float16 inputs and outputs get a Cast."""
    inputs, outputs = (
        [v for v in side if v.dtype == _HALF] for side in (graph.inputs, graph.outputs)
    )
    for inner in (graph, *graph.subgraphs()):
        for value in inner.initializers.values():
            if value.const_value is not None and value.const_value.dtype == _HALF:
                value.const_value, value.type = _widened(value.const_value), ir.TensorType(_FLOAT)
        own_inputs = () if inner is graph else inner.inputs
        for value in (*own_inputs, *(value for node in inner for value in node.outputs)):
            if value.dtype == _HALF:
                # A new type, since a copy of a model shares those with its original.
                value.type = ir.TensorType(_FLOAT)
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value == _HALF:
                node.attributes.add(ir.AttrInt64(name, _FLOAT))
            elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
                node.attributes.add(ir.AttrTensor(name, _widened(attribute.value)))
    for value in inputs:
        readers, cast = list(value.uses()), ir.node("Cast", [value], {"to": _FLOAT})
        graph.insert_before(graph[0], cast)
        cast.outputs[0].name = f"{value.name}.float"
        for node, index in readers:
            node.replace_input_with(index, cast.outputs[0])
    for value in (value for value in outputs if value.producer() is not None):
        narrow = ir.val(value.name, _HALF)
        value.name = f"{narrow.name}.float"
        graph.append(ir.node("Cast", [value], {"to": _HALF}, outputs=[narrow]))
        graph.outputs[graph.outputs.index(value)] = narrow


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
