"""The operators and attributes that TensorRT's parser or builder refuses, in float or not.

tests/core/targets/test_tensorrt.py holds each rule to their verdict.
"""

from collections.abc import Iterator

import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, is_op, operand

_MISSING = {
    *("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
    *("BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase"),
    *("SequenceInsert", "SequenceLength", "SequenceMap", "SplitToSequence"),
    *("Optional", "OptionalGetElement", "OptionalHasElement"),
    *("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"),
    *("AffineGrid", "CenterCropPad", "Col2Im", "ImageDecoder", "MaxRoiPool", "MaxUnpool"),
    *("Bernoulli", "Multinomial", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    *("Compress", "CumProd", "DFT", "Det", "MelWeightMatrix", "Unique"),
}
_MISSING_TYPES = (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64)
_MOST_AXES, _LARGEST_K, _LARGEST_LRN = 8, 3840, 15
# Their second input.
_TAKE_AXES = {
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "CumSum", "Squeeze", "Unsqueeze"),
}
# How many of the last axes each mode can resize.
_RESIZED_AXES = {"linear": 3, "cubic": 2}


def refused_forms(node: ir.Node) -> Iterator[str]:
    """Why TensorRT refuses `node`, with what to do about it where the model has a say."""
    if node.domain or node.op_type in _MISSING:
        yield f"there is no {node.op_type} for it"
        return
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if any(value.shape is not None and len(value.shape) > _MOST_AXES for value in values):
        yield f"it has more than {_MOST_AXES} axes; merge some in the model"
    attributes = node.attributes
    is_dilated, is_strided = (
        max(attributes.get_ints(name, [1]), default=1) > 1 for name in ("dilations", "strides")
    )
    if is_op(node, "MaxPool", "AveragePool", "LpPool") and is_dilated:
        yield "it is a dilated pooling; use one without dilation in the model"
    if is_op(node, "MaxPool") and len(node.outputs) > 1:
        yield "it is a MaxPool that gives indices; turn off return_indices in the model"
    if is_op(node, "LpPool") and attributes.get_int("p", 2) not in (1, 2):
        yield "it is an LpPool with a norm other than 1 or 2"
    if is_op(node, "ConvTranspose") and is_dilated and is_strided:
        yield "it is a ConvTranspose with both a stride and a dilation; drop one in the model"
    if is_op(node, "LRN") and attributes.get_int("size") not in range(1, _LARGEST_LRN + 1, 2):
        yield f"it is an LRN whose size is even, or above {_LARGEST_LRN}"
    if is_op(node, "ScatterND") and attributes.get_string("reduction", "none") != "none":
        yield "it is a ScatterND that accumulates; write it without accumulate=True in the model"
    if is_op(node, "Cast") and (to := attributes.get_int("to")) in _MISSING_TYPES:
        yield f"it casts to {ir.DataType(to).name.lower()}; use int32 or int64 in the model"
    if is_op(node, "TopK") and (k := constant(operand(node, 1))) is not None and k > _LARGEST_K:
        yield f"it is a TopK or a sort of more than {_LARGEST_K} values; take fewer in the model"
    if is_op(node, "LSTM") and attributes.get_int("input_forget"):
        yield "it is an LSTM with coupled input and forget gates"
    if is_op(node, "LSTM", "GRU", "RNN") and attributes.get_int("layout"):
        # The parser ignores it, and so steps through the batch.
        yield "it is a recurrent layer with the batch first; transpose its input in the model"
    if node.op_type in _TAKE_AXES and (axes := operand(node, 1)) and constant(axes) is None:
        yield "it computes its axes as it runs; use fixed ones in the model"
    if is_op(node, "Resize"):
        yield from _refused_resizes(node)
    if is_op(node, "QuantizeLinear", "DequantizeLinear") and _has_a_short_block(node):
        # Where the count of blocks divides the axis, it builds an engine with other blocks.
        yield "its last block is short; choose a group_size that divides the layer's inputs"


def _refused_resizes(node: ir.Node) -> Iterator[str]:
    if node.attributes.get_int("antialias"):
        yield "it is a Resize with antialiasing; pass antialias=False in the model"
    if node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield "it is a Resize that keeps the aspect ratio; compute both sizes in the model"
    coordinates = node.attributes.get_string("coordinate_transformation_mode")
    if coordinates in ("half_pixel_symmetric", "tf_crop_and_resize"):
        yield f"it is a Resize by {coordinates}"
    mode, scales = node.attributes.get_string("mode", "nearest"), constant(operand(node, 2))
    if mode in _RESIZED_AXES and scales is not None and "axes" not in node.attributes:
        count = _RESIZED_AXES[mode]
        if (scales[:-count] != 1).any():
            yield f"it is a {mode} Resize of other axes than the last {count}"


def _has_a_short_block(node: ir.Node) -> bool:
    block, shape = node.attributes.get_int("block_size"), first_input(node).shape
    if not block or shape is None:
        return False
    size = shape[node.attributes.get_int("axis", 1)]
    return isinstance(size, int) and size > block and size % block != 0
