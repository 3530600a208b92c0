"""What earlier releases stored still opens, and still gives the numbers stored with it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from helpers import calibrated, eager, export, run_stock
from qonnx_runtime import Session, library_path
from qonnx_runtime._cli.main import main
from qonnx_torch import PACT, load_quantized, validate_parity
from stored_models import Net, Plain, Reader, Upsampler

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request):
    return request.param


@pytest.fixture
def numbers(folder):
    with np.load(folder / "numbers.npz") as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def whole(path):
    return torch.load(path, weights_only=False)


def test_an_exported_file(folder, numbers):
    path, x = folder / "model.onnx", numbers["x"]
    np.testing.assert_allclose(Session(path).run(x.numpy())[0], numbers["exported"], atol=1e-6)
    np.testing.assert_allclose(run_stock(onnx.load(path), x)[0], numbers["exported"], atol=1e-6)
    assert validate_parity(whole(folder / "quantized.pt"), path, (x,)).ok


def test_a_reference_file(folder):
    assert main(["verify", str(folder / "model.onnx"), str(folder / "reference.npz")]) == 0


@pytest.mark.filterwarnings("error")
def test_a_pickled_model(folder, numbers):
    model = whole(folder / "quantized.pt")
    np.testing.assert_allclose(eager(model, numbers["x"]), numbers["quantized"], atol=1e-6)


def test_a_state_dict_of_quantize(folder, numbers):
    model = calibrated(Net(), 5 * torch.randn(2, 3, 6, 6))
    model.load_state_dict(torch.load(folder / "quantized_state.pt"))
    np.testing.assert_allclose(eager(model, numbers["x"]), numbers["quantized"], atol=1e-6)


def stored(folder, name):
    """A folder holds only the formats that changed."""
    if not (folder / name).exists():
        pytest.skip(f"{folder.name} has no {name}")
    return folder / name


def test_a_state_dict_that_learns_fewer_ranges_than_the_model(folder, numbers):
    saved = torch.load(stored(folder, "upsampler.pt"))
    model = calibrated(Upsampler(), numbers["x"], weight_bits=4, activation_bits=4)
    assert len(list(model.parameters())) > len(saved["parameters"])
    model.load_state_dict(saved["state"])
    assert [name for name, _ in model.named_parameters()] == saved["parameters"]
    np.testing.assert_allclose(eager(model, numbers["x"]), saved["y"], atol=1e-6)


def test_a_compiled_file(folder, numbers):
    options = ort.SessionOptions()
    options.register_custom_ops_library(library_path())
    path, x = stored(folder, "compiled.onnx"), numbers["x"][:1].numpy()
    for outputs in (Session(path).run(x), ort.InferenceSession(path, options).run(None, {"v0": x})):
        np.testing.assert_array_equal(outputs[0], numbers["compiled"])


def test_a_state_dict_of_pact(folder, numbers):
    layer = PACT(3, 1.0, low=0.0, channels=3)
    layer.load_state_dict(torch.load(stored(folder, "pact_state.pt")))
    np.testing.assert_array_equal(eager(layer, numbers["x"]), numbers["pact"])


def test_a_declared_grid(folder, numbers):
    model, x = whole(stored(folder, "declared.pt")), numbers["x"]
    np.testing.assert_array_equal(run_stock(export(model, x).model, x)[0], eager(model, x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [3, 4])
def test_later_versions_of_the_checkpoints(version):
    """The sample of version 4 has a blockwise layer."""
    folder = Path(__file__).parent / f"checkpoint_v{version}"
    loaded = load_quantized(Reader().eval(), torch.load(folder / "quantized_state.pt"))
    with np.load(folder / "numbers.npz") as numbers:
        for model in (loaded, whole(folder / "quantized.pt")):
            actual = eager(model, torch.from_numpy(numbers["ids"]))
            np.testing.assert_allclose(actual, numbers["quantized"], atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_state_dict_with_fitted_scales_and_groups(folder, numbers):
    model = load_quantized(Plain(), torch.load(stored(folder, "fitted_state.pt"))).eval()
    np.testing.assert_allclose(eager(model, numbers["x"]), numbers["fitted"], atol=1e-6)


def test_a_file_with_packed_and_encoded_weights(folder, numbers):
    path = stored(folder, "small_weights.onnx")
    (actual,) = Session(path).run(numbers["x"].numpy())
    np.testing.assert_allclose(actual, numbers["small_weights"], atol=2e-5)
    assert main(["verify", str(path), str(path.with_suffix(".npz"))]) == 0
