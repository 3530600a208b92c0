"""Translate a captured graph to ONNX, with a placeholder op for each quantizer."""
