"""Two voices through `quantize_onnx` with the defaults: size, speed, and what Whisper hears.

python -m benchmarks.voices [piper] [kokoro]

It needs piper-tts for its phonemes, and Debian's python3-pattern for its sentences.
"""

import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import transformers
from huggingface_hub import hf_hub_download
from piper.phonemize_espeak import EspeakPhonemizer
from scipy.signal import resample_poly

from benchmarks.accuracy.onnx_files import Feeds, plain
from benchmarks.accuracy.speech_and_text import RATE, reviews, word_errors
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_runtime import Session, quantize_onnx

Voice = tuple[Path, Callable[[list[str]], Feeds], int]
CALIBRATION, SCORED, TAKES = 16, 20, 3


def piper() -> Voice:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    config = json.loads(Path(settings).read_bytes())
    numbers, noise = config["phoneme_id_map"], config["inference"]
    scales = np.array([noise[key] for key in ("noise_scale", "length_scale", "noise_w")], "f")

    def feeds(phonemes: list[str]) -> Feeds:
        ids = [numbers[sign][0] for sign in "_".join(["^", *phonemes, "$"])]
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}

    return Path(path), feeds, config["audio"]["sample_rate"]


def kokoro() -> Voice:
    """With a random style, in place of one of its voice files."""
    download = partial(hf_hub_download, "onnx-community/Kokoro-82M-v1.0-ONNX")
    numbers = json.loads(Path(download("tokenizer.json")).read_bytes())["model"]["vocab"]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("f")

    def feeds(phonemes: list[str]) -> Feeds:
        ids = [0, *(numbers[sign] for sign in phonemes if sign in numbers), 0]
        return {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, "f")}

    return Path(download("onnx/model.onnx")), feeds, 24_000


VOICES = {"piper": piper, "kokoro": kokoro}


def words(text: str) -> list[str]:
    return re.findall("[a-z']+", text.lower())


def measure(targets: Targets, name: str, path: Path) -> None:
    source, feeds, rate = VOICES[name]()
    texts = reviews(Path("/usr/share"), "polarity-en-pang&lee2.csv")
    texts = [t for t in texts if re.fullmatch("[A-Za-z ,]{50,90}[. ]*", t.strip())][
        : CALIBRATION + SCORED
    ]
    batches = [feeds(EspeakPhonemizer().phonemize("en-us", text)[0]) for text in texts]
    start = time.perf_counter()
    quantize_onnx(source, batches[:CALIBRATION], path)
    targets.note(f"{name}: seconds to quantize", time.perf_counter() - start)
    targets.at_most(
        f"{name}: size against float", path.stat().st_size / source.stat().st_size, 0.35
    )
    runs = {"float": plain(source), "ours": Session(path, threads=1).run, "plain": plain(path)}
    times = median_times({key: partial(run, batches[-1]) for key, run in runs.items()}, 20)
    targets.at_least(f"{name}: speed against float", times["float"] / times["ours"], 1.8)
    targets.note(f"{name}: in a plain session", times["float"] / times["plain"])
    if name != "piper":
        return
    whisper = transformers.pipeline("automatic-speech-recognition", "openai/whisper-base")

    def error_rate(run: Callable[[Feeds], list]) -> float:
        """Each sentence is spoken several times, since the noise alone changes what is heard."""
        clips = (run(batch)[0].ravel() for batch in batches[CALIBRATION:] * TAKES)
        listen = partial(whisper, generate_kwargs={"language": "en"})
        heard = (words(listen(resample_poly(clip, RATE, rate))["text"]) for clip in clips)
        said = list(map(words, texts[CALIBRATION:] * TAKES))
        return 100 * sum(map(word_errors, heard, said)) / sum(map(len, said))

    targets.note(f"{name}: float's word error, %", exact := error_rate(runs["float"]))
    targets.at_most(f"{name}: ours", error_rate(runs["ours"]), exact + 1)


if __name__ == "__main__":
    ort.set_seed(0)
    report = Targets()
    for each in sys.argv[1:] or VOICES:
        with tempfile.TemporaryDirectory() as folder:
            measure(report, each, Path(folder, "voice.onnx"))
    report.finish()
