import pytest


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr("qonnx_runtime._gains._TIMING_SECONDS", 0.01)
