"""Libraries that open their own sessions run on our kernels, with their own results."""

import gc
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont

from qonnx_runtime import patch_onnxruntime, quantize_onnx, unpatch_onnxruntime

SENTENCES = ["Integers are quick.", "A longer sentence pads the shorter one that is beside it."]
INT8_FILE = "onnx/model_quantized.onnx"


def with_and_without(make):
    """`make` gives a function. Return its results, and our kernels in the sessions that it has."""
    expected = make()()
    gc.collect()
    patch_onnxruntime()
    try:
        actual = (run := make())()
    finally:
        unpatch_onnxruntime()
    sessions = [each for each in gc.get_objects() if type(each) is ort.InferenceSession]
    assert run is not None  # It has kept those sessions alive.
    return actual, expected, {k for s in sessions for k in getattr(s, "kernels", {}).values()}


@pytest.fixture(scope="module")
def minilm():
    return snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", INT8_FILE])


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_optimum(minilm, use_io_binding):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(minilm)(SENTENCES, padding=True, return_tensors="pt")
    subfolder, name = INT8_FILE.split("/")

    def make():
        model = ORTModelForFeatureExtraction.from_pretrained(
            minilm, subfolder=subfolder, file_name=name, use_io_binding=use_io_binding
        )
        return lambda: model(**inputs).last_hidden_state.numpy()

    actual, expected, kernels = with_and_without(make)
    assert "Linear" in kernels
    np.testing.assert_array_equal(actual, expected)


def test_fastembed(minilm):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
    TextEmbedding.add_custom_model("int8", PoolingType.MEAN, True, source, 384, INT8_FILE)

    def make():
        model = TextEmbedding("int8", specific_model_path=minilm)
        return lambda: np.stack(list(model.embed(SENTENCES)))

    actual, expected, kernels = with_and_without(make)
    assert "Linear" in kernels
    np.testing.assert_array_equal(actual, expected)


def page(text, size):
    image = Image.new("RGB", (320, 96), "white")
    ImageDraw.Draw(image).text((size, 30), text, "black", ImageFont.load_default(size))
    return np.array(image)


def test_rapidocr(tmp_path):
    import rapidocr

    (detector,) = Path(rapidocr.__file__).parent.glob("models/*det*.onnx")
    pages = [page(text, size) for text in SENTENCES for size in (16, 24, 32)]
    batches = [np.float32(each.transpose(2, 0, 1)[None] / 127.5 - 1) for each in pages]
    path = quantize_onnx(detector, batches, tmp_path / "det.onnx", min_sqnr=0, verbose=False).path

    def make():
        engine = rapidocr.RapidOCR(params={"Det.model_path": str(path), "Det.limit_side_len": 96})
        return lambda: engine(page("Eight bits", 28))

    actual, expected, kernels = with_and_without(make)
    assert "IntegerConv" in kernels
    assert actual.txts == expected.txts == ("Eight bits",)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
