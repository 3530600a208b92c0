"""Write a captured model as standard ONNX: translate, lower the quantizers, check, save."""
