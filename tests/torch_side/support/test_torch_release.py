"""Capture leans on private names of PyTorch's. If one moves, this says which."""

import re
from pathlib import Path

import pytest
import torch
from torch import overrides
from torch.overrides import has_torch_function_unary

from qonnx_torch._support import torch_release
from qonnx_torch._support.redispatch import _redispatch


def test_every_name_exists():
    assert torch_release.missing_names() == []


def test_ci_tests_the_newest_release_that_we_call_tested():
    pins = (Path(__file__).parents[3] / ".ci/requirements-newest.txt").read_text()
    pinned = re.search(r"^torch==(\d+)\.(\d+)", pins, re.MULTILINE).groups()
    assert tuple(map(int, pinned)) == torch_release.NEWEST_TESTED


@pytest.mark.filterwarnings("error")
def test_only_a_newer_release_gets_a_warning_which_names_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "{}.{}.9+cpu".format(*torch_release.NEWEST_TESTED))
    torch_release.warn_if_untested()
    monkeypatch.setattr(torch, "__version__", "3.0.0a0+git1234")
    monkeypatch.delattr(torch, "_lazy_clone")
    monkeypatch.delattr(torch._guards, "detect_fake_mode")
    with pytest.warns(UserWarning, match=r"lacks \S+detect_fake_mode, torch._lazy_clone,"):
        torch_release.warn_if_untested()


def by_name(x, *, shift=1):
    if has_torch_function_unary(x):
        return overrides.handle_torch_function(by_name, (x,), x)
    return x.sin().add(shift)


def by_module(x, shift=1):
    if torch.overrides.has_torch_function((x,)) or overrides.has_torch_function_variadic(x):
        return overrides.handle_torch_function(by_module, (x,), x)
    return torch.sin(x).add(shift)


@pytest.mark.parametrize("function", [by_name, by_module])
def test_our_own_redispatch_shows_a_mode_the_calls_inside(function):
    seen, x = [], torch.randn(3)

    class Mode(overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            if func is not function:
                return func(*args, **kwargs or {})
            with self:
                return _redispatch(func, types, args, kwargs)

    with Mode():
        y = function(x)
    assert seen == [function.__name__, "sin", "add"]
    assert torch.equal(y, x.sin() + 1)
