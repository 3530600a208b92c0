"""The guards for Arm, on any CPU. `.ci/check-arm` runs the same files on Arm itself."""

import numpy as np
import onnx
import pytest

from helpers import export, integer_weights, run_as_written
from lowest_weights import LAYERS, exported_model, images_with_lowest_codes, peer_file
from qonnx_core.scheme.saturation import Hazard
from qonnx_runtime import Session
from qonnx_runtime._backends.cpu import signed_weights
from qonnx_runtime._cli.main import main

X = images_with_lowest_codes()


@pytest.mark.parametrize(
    ("target", "lowest", "stored"),
    [("onnxruntime", -128, "u1"), ("arm", -128, "u1"), ("vnni", -128, "i1"), ("arm", -127, "i1")],
)
def test_export_stores_risky_weights_as_uint8(target, lowest, stored):
    result = export(exported_model(lowest), X, target=target, dynamic_shapes={})
    assert [weight.dtype for weight in integer_weights(result.model)] == [stored] * 3
    assert not [text for text in result.parity.warnings if "overflow" in text]


@pytest.mark.parametrize("kind", LAYERS)
def test_another_tools_file_gets_a_warning(kind, tmp_path, capsys):
    np.save(x := tmp_path / "x.npy", X.numpy())
    for lowest in (-128, -127):
        onnx.save(peer_file(kind, np.uint8, lowest), path := tmp_path / "m.onnx")
        assert main(["inspect", str(path), "--target", "arm"]) == (lowest == -128)
        capsys.readouterr()
        main(["verify", str(path), str(x)])
        where = "every Arm CPU" if kind == "depthwise" else "Arm without dot products"
        assert (f"can overflow on {where}" in capsys.readouterr().out) == (lowest == -128)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_correction_changes_no_bit(kind, monkeypatch):
    monkeypatch.setattr(signed_weights, "cpu_hazards", lambda: Hazard.ARM)
    proto = peer_file(kind, np.uint8)
    with pytest.warns(UserWarning, match="can saturate"):
        session = Session(proto)
    np.testing.assert_array_equal(session.run(X)[0], run_as_written(proto, X)[0])
