"""`export_pretrained`: a folder from which other libraries generate."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import nn

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats import saving
from qonnx_core.formats.scratch import scratch_file
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.targets.registry import target_named
from qonnx_core.text import wrapped
from qonnx_runtime import Session
from qonnx_torch._export.api import ExportResult, as_proto
from qonnx_torch._export.capture.decoder import HIDDEN_STATES
from qonnx_torch._export.capture.kv_cache import CROSS, PAST, PRESENT
from qonnx_torch._export.capture.program import quiet
from qonnx_torch._export.capture.steps import Part
from qonnx_torch._export.check import is_close, require_valid
from qonnx_torch._export.merged_decoder import (
    IS_LATER,
    SOURCE_STATES,
    merged_decoder,
    plain_encoder,
)
from qonnx_torch._export.pipeline import Draft, check, draft_of
from qonnx_torch._export.progress import Progress
from qonnx_torch._export.settings import Settings
from qonnx_torch._support.conventions import has_encoder
from qonnx_torch._support.exclusive import one_thread_at_a_time
from qonnx_torch._support.torch_internals import unwrapped

_DECODER, _ENCODER, _MERGED = (
    Path("onnx", f"{name}.onnx") for name in ("model", "encoder_model", "decoder_model_merged")
)


def export_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    processor: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    target: str = "onnxruntime",
    verbose: bool = True,
) -> ExportResult:
    """Export a transformers model for Optimum, onnxruntime-genai and transformers.js.

    As in `export_quantized`, the files are checked first, and on any failure none has changed.

    Args:
        model: A decoder, or an encoder-decoder such as Whisper, quantized in any way.
        folder: It is made if need be. Files of other names in it stay.
        processor: Its tokenizer or processor, which those libraries load from the folder too.
        kwargs: Example inputs. They may be left out for a model from `quantize` with data.
        target: "onnxruntime", or another that runs there, as for `export_quantized`.
        verbose: Print the summary, and the stages of a long export as it goes.

    Returns:
        That of `export_quantized` for the decoder's file, with the encoder's as `.encoder`.
    """
    inner = unwrapped(model) if isinstance(model, nn.Module) else model
    configs = _configs(inner, processor)
    root, inputs = _checked_folder(folder), _source_files(inner)
    names = [_ENCODER, _MERGED] if has_encoder(inner) else [_DECODER]
    saving.check_outputs([p for name in (*configs, *names) if (p := root / name).exists()], inputs)

    settings, progress = (
        Settings(target=target_named(target)),
        Progress(verbose, len(list(model.modules()))),
    )
    drafts, reports = [], []
    for part in (Part.ENCODER, Part.DECODER)[-len(names) :]:
        drafts.append(draft_of(model, None, kwargs, part | Part.SERVED, settings, progress))
        with one_thread_at_a_time():
            reports.append(check(drafts[-1], progress, tuple((root / n).absolute() for n in names)))
    models = _recut(*drafts) if has_encoder(inner) else [drafts[0].model]
    if not has_encoder(inner):
        configs[Path("genai_config.json")] = _as_json(_for_genai(inner, models[0]))
    paths = [root / name for name in names]
    summaries = [
        draft.summary.text(draft.model, report, path, saved)
        for draft, report, path, saved in zip(drafts, reports, paths, models, strict=True)
    ]

    contents: dict[Path, ir.Model | bytes] = {root / name: data for name, data in configs.items()}
    contents |= dict(zip(paths, models, strict=True))
    try:
        for path in contents:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise QonnxError(
            f"Cannot make '{path.parent}': {error.strerror}. Choose another folder."
        ) from error
    saving.save(contents, inputs=inputs)
    if verbose:
        print(wrapped("\n".join(summaries)))
    *encoder, result = (
        ExportResult(as_proto(each, path), path, report, summary)
        for each, path, report, summary in zip(models, paths, reports, summaries, strict=True)
    )
    return replace(result, encoder=encoder[0]) if encoder else result


def _checked_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or Path(folder).is_file():
        raise QonnxError(f"Expected the path of a folder, but got {folder!r}.")
    return Path(folder)


def _source_files(model: nn.Module) -> list[Path]:
    """The float model's own configuration must not be replaced."""
    source = getattr(model, "name_or_path", "")
    return list(Path(source).glob("*")) if source and Path(source).is_dir() else []


def _configs(model: Any, processor: Any) -> dict[Path, bytes]:
    """As transformers saves them, by their paths in the folder."""
    if not hasattr(getattr(model, "generation_config", None), "save_pretrained"):
        raise QonnxError(
            f"Expected a transformers model that generates, but got a {type(model).__name__}. "
            "For any other, use export_quantized."
        )
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise QonnxError(f"Expected a tokenizer or a processor, not a {type(processor).__name__}.")
    with scratch_file() as path:
        # A processor saves these in a file of its own, where transformers.js does not look.
        parts = (
            getattr(processor, name, None) for name in ("feature_extractor", "image_processor")
        )
        savers = model.config, model.generation_config, processor, *parts
        for each in (each for each in savers if each is not None):
            try:
                each.save_pretrained(path.parent)
            except ValueError as error:
                raise QonnxError(
                    f"Cannot save the {type(each).__name__} ({brief(error)})."
                ) from error
        saved = (each for each in path.parent.rglob("*") if each.is_file())
        files = {each.relative_to(path.parent): each.read_bytes() for each in saved}
    # transformers.js picks a file by this type. "fp32" stands for the one without a suffix.
    ours = {"dtype": "float32", "use_cache": True, "transformers.js_config": {"dtype": "fp32"}}
    files[Path("config.json")] = _as_json(json.loads(files[Path("config.json")]) | ours)
    return files


def _as_json(data: Mapping[str, Any]) -> bytes:
    return json.dumps(data, indent=2).encode()


def _for_genai(model: Any, decoder: ir.Model) -> dict[str, Any]:
    config, generation = model.config.get_text_config(), model.generation_config
    declared = {info.name: info for info in describe_inputs(decoder)}
    _, heads, _, head_size = declared[f"{PAST}0.key"].shape or (0,) * 4
    ends = np.ravel([] if generation.eos_token_id is None else generation.eos_token_id).tolist()
    length = getattr(config, "max_position_embeddings", None) or 2048
    cache = {kind: f"%d.{kind}" for kind in ("key", "value")}
    inputs = {name: name for name in declared if not name.startswith(PAST)}
    sizes = {
        "head_size": head_size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": (len(declared) - len(inputs)) // 2,
    }
    names = {
        "inputs": inputs | {f"past_{k}_names": PAST + v for k, v in cache.items()},
        "outputs": {"logits": "logits"}
        | {f"present_{k}_names": PRESENT + v for k, v in cache.items()},
    }
    tokens = {
        "bos_token_id": generation.bos_token_id,
        "eos_token_id": ends or None,
        "pad_token_id": next((n for n in (generation.pad_token_id, *ends) if n is not None), None),
    }
    search = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams")
    return {
        "model": {
            "type": "decoder",
            "context_length": length,
            "vocab_size": config.vocab_size,
            **{name: token for name, token in tokens.items() if token is not None},
            "decoder": {"filename": _DECODER.as_posix(), **sizes, **names},
        },
        "search": {
            "max_length": length,
            "past_present_share_buffer": False,
            **{name: n for name in search if (n := getattr(generation, name, None)) is not None},
        },
    }


def _recut(encoder: Draft, decoder: Draft) -> list[ir.Model]:
    """Both branches must give what the two files that were checked give."""
    models = [plain_encoder(encoder.model), merged_decoder(encoder.model, decoder.model)]
    for model in models:
        require_valid(model)
    with quiet():
        before, after, merged = (
            Session(m.clone()) for m in (encoder.model, decoder.model, models[1])
        )
    names = [info.name.replace(PRESENT, PAST) for info in before.outputs]
    computed = dict(zip(names, before.run(*encoder.example.inputs), strict=True))
    states = computed.pop(HIDDEN_STATES)
    step = dict(zip((info.name for info in after.inputs), decoder.example.inputs, strict=True))
    expected = after.run(step | computed)[0]
    empty = {name: x[:, :, :0] for name, x in step.items() if CROSS in name}
    for is_later, cross in ((False, empty), (True, computed)):
        given = {SOURCE_STATES: states, IS_LATER: np.array([is_later])}
        if not is_close(merged.run(step | cross | given)[0], expected):
            raise QonnxError(
                "The merged decoder does not give the logits of the files that it was made of, so "
                "nothing was saved. Please report this fault of ours."
            )
    return models
