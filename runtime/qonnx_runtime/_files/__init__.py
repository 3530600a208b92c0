"""Read and write ONNX files of any size, safely."""
