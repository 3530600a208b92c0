"""Groups of ONNX operators that several passes care about."""

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

# onnxruntime runs these on codes when the same grid stands on both sides. It also moves Q and DQ
# nodes across them by itself.
MOVES = (
    "MaxPool",
    "Reshape",
    "Flatten",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "DepthToSpace",
)

# Each value of their first output is zero or one of their first input's.
KEEPS_GRID = (*MOVES, "Relu", "Expand", "Gather", "Identity")
