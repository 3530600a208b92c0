"""Mappings as examples, and the user's own metadata."""

import ast
from collections import OrderedDict, UserDict
from collections.abc import Mapping
from types import MappingProxyType

import onnxruntime as ort
import pytest
import torch
from torch import nn

from helpers import Lambda, assert_mostly_same_codes, calibrated, export, images
from qonnx_runtime import QonnxError
from qonnx_torch import export_quantized, quantize, validate_parity


class Record(Mapping):
    def __init__(self, items):
        vars(self).update(items)

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return len(vars(self))


class Subclass(dict):
    pass


KINDS = [dict, OrderedDict, UserDict, MappingProxyType, Record, Subclass]


class TwoInputs(nn.Linear):
    def forward(self, pixels, gain=1, extras=None):
        return super().forward(pixels * gain) + extras["shift"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_quantize_is_an_example(kind):
    def batch(pixels, shift):
        return kind({"pixels": pixels, "gain": 2, "extras": kind({"shift": shift})})

    example = batch(torch.randn(16, 8), torch.randn(16, 4))
    qmodel = quantize(TwoInputs(8, 4), [example], verbose=False)
    proto = export_quantized(qmodel, example, verbose=False).model
    assert [x.name for x in proto.graph.input] == ["pixels", "extras_shift"]
    by_position = Lambda(lambda _, *x: qmodel(**batch(*x)))
    assert_mostly_same_codes(proto, by_position, torch.randn(50, 8), torch.randn(50, 4))
    assert validate_parity(qmodel, proto, example).ok


@pytest.mark.parametrize("key", ["pixels", "batch"])
def test_a_mapping_that_is_the_first_argument(key):
    class Net(nn.Linear):
        def forward(self, batch):
            return super().forward(getattr(batch, key))

    example = Record({key: torch.randn(16, 8)})
    qmodel = calibrated(Net(8, 4), example)
    proto = export_quantized(qmodel, example, verbose=False).model
    assert_mostly_same_codes(
        proto, Lambda(lambda _, x: qmodel(Record({key: x}))), torch.randn(9, 8)
    )


def test_metadata(tmp_path):
    model, x, path = calibrated(nn.Conv2d(3, 4, 3), images()), images(), tmp_path / "m.onnx"
    names = {0: "person", 1: "vélo"}
    export(model, x, f=path, metadata={"names": names, "stride": 32, "task": "detect"})
    stored = ort.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert ast.literal_eval(stored.pop("names")) == names
    (own,) = export(model, x).model.metadata_props
    assert stored == {"stride": "32", "task": "detect", own.key: own.value}
    for metadata in ({own.key: ""}, {"qonnx_compiled": 1}, {3: "x"}, ["x"], {"x": "\ud800"}):
        with pytest.raises(QonnxError, match="metadata"):
            export(model, x, metadata=metadata)
