"""Files that other exporters wrote from the same model."""

import onnx
import pytest
import torch
import torch.ao.quantization as tq
from brevitas import nn as qnn
from brevitas.export import export_onnx_qcdq
from torch import nn

from frontends import converted, prepared, stubbed, warmed
from helpers import images
from qonnx_torch import validate_parity


def layers():
    return nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)


def by_torchscript(flow, path):
    # Weights of 7 bits, so that no CPU saturates on that exporter's file.
    observer = tq.PerChannelMinMaxObserver.with_args(
        dtype=torch.qint8, qscheme=torch.per_channel_symmetric, quant_min=-63, quant_max=63
    )
    config = tq.QConfig(tq.default_observer, observer)
    if flow is prepared:
        config = tq.get_default_qat_qconfig("fbgemm", version=0)
    model = flow(stubbed(*layers()), images(16), qconfig=config)
    for conv in model if flow is prepared else ():
        if isinstance(conv, nn.Conv2d):
            # Its largest weight lies on a tie, which that file would round the other way.
            conv.weight_fake_quant.scale *= 1.013
    torch.onnx.export(model, (images(),), path, dynamo=False)
    return model


def by_brevitas(path):
    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=6),
        qnn.QuantConv2d(3, 8, 3, weight_bit_width=4),
        qnn.QuantReLU(bit_width=4),
        qnn.QuantConv2d(8, 8, 3, weight_bit_width=4),
        qnn.QuantReLU(bit_width=5),
    )
    export_onnx_qcdq(warmed(model, images(16)), images(), str(path), opset_version=13, dynamo=False)
    return model


WRITERS = {
    "TorchScript, prepared": lambda path: by_torchscript(prepared, path),
    "TorchScript, converted": lambda path: by_torchscript(converted, path),
    "Brevitas": by_brevitas,
}


@pytest.mark.parametrize("name", WRITERS)
def test_it_is_matched_and_a_change_is_found(name, tmp_path):
    model = WRITERS[name](path := tmp_path / "model.onnx")
    report = validate_parity(model, path, (images(),))
    report.assert_ok()
    kinds = [row.kind for row in report.layers]
    assert (kinds.count("weight"), kinds.count("activation")) == (2, 3)

    proto = onnx.load(path)
    arrays = [*proto.graph.initializer]
    arrays += [node.attribute[0].t for node in proto.graph.node if node.op_type == "Constant"]
    (tensor,) = (tensor for tensor in arrays if tensor.dims == [8, 8, 3, 3])
    weight = onnx.numpy_helper.to_array(tensor).copy()
    weight[0] //= -1 if weight.dtype.kind == "i" else 1e9
    tensor.CopyFrom(onnx.numpy_helper.from_array(weight, tensor.name))
    row = next(row for row in validate_parity(model, proto, (images(),)).layers if not row.ok)
    assert (row.kind, row.cause, row.differing) == ("weight", "changed weights", 1 / 8)


def test_a_file_that_lost_the_quantizers_is_inconclusive(tmp_path):
    model = prepared(stubbed(*layers()), images(16))
    torch.onnx.export(stubbed(*layers()).eval(), (images(),), tmp_path / "m.onnx", dynamo=False)
    report = validate_parity(model, tmp_path / "m.onnx", (images(),))
    assert (report.verdict, report.ok) == ("inconclusive", False)
