"""What qonnx_torch and qonnx_runtime share, in NumPy and onnx_ir alone. None of it is public."""
