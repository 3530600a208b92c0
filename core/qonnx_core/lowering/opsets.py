"""The opsets from which QuantizeLinear and DequantizeLinear have what lowering writes."""

FIRST_OPSET_WITH_FLOAT8 = 19
# It also brought scales for blocks.
FIRST_OPSET_WITH_4_BITS = 21
