"""The rewrites for onnxruntime's CUDA provider."""
