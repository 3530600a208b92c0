"""Read and write ONNX files of any size, their manifest, and reference files."""
