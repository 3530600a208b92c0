import pytest
import torch

from helpers import require_gpu
from qonnx_runtime._backends.cuda import provider
from qonnx_runtime._cli import commands
from qonnx_runtime._session import binding, inputs
from qonnx_runtime._stock import CPU


@pytest.fixture(params=["cpu", "gpu"])
def place(request, monkeypatch):
    """Where torch keeps the tensors that stand for those on the GPU."""
    if request.param == "gpu":
        require_gpu()
        return "cuda"
    monkeypatch.setattr(provider, "CUDA", CPU)
    monkeypatch.setattr(provider, "cuda_obstacle", lambda gpu: "")
    monkeypatch.setattr(binding, "GPU_MEMORY", "cpu")
    for module in (provider, commands):
        monkeypatch.setattr(module, "cuda_providers", lambda gpu, given: [CPU])
    for module in (inputs, binding):
        monkeypatch.setattr(
            module, "is_on_gpu", lambda x: isinstance(x, torch.Tensor) and hasattr(x, "marked")
        )
    return "cpu"
