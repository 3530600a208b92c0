"""Capture leans on private names of PyTorch's. If one moves, this says which."""

import ast
import functools
import inspect

import pytest
import torch

from qonnx_torch._support import dispatcher, torch_internals

SOURCE = ast.parse(inspect.getsource(torch_internals) + inspect.getsource(dispatcher))
PATHS = {ast.unparse(node) for node in ast.walk(SOURCE) if isinstance(node, ast.Attribute)}
OF_OPERATORS = ["_schema", "_overloadname", "_can_decompose", "overloadpacket._qualified_op_name"]


@pytest.mark.parametrize("path", sorted(path for path in PATHS if path.startswith("torch._")))
def test_the_name_exists(path):
    assert functools.reduce(getattr, path.split(".")[1:], torch) is not None


@pytest.mark.parametrize("path", OF_OPERATORS)
def test_operators_have_the_attribute(path):
    assert functools.reduce(getattr, path.split("."), torch.ops.aten.relu.default) is not None
