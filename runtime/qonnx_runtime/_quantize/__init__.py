"""Post-training quantization (PTQ) of a float ONNX file, on the core's placement and algorithms."""
