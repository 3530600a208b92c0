"""`as_deployed`: the exported graph, computed in torch as onnxruntime computes it."""
