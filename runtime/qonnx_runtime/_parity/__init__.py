"""Judge an ONNX file against a record of what PyTorch computed."""
