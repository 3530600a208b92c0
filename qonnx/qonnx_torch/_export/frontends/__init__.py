"""Adapt the models of PyTorch's quantization flows, so that they are captured like any other."""
