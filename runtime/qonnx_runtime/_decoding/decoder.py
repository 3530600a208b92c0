"""`Decoder`: the steps of generation, each at the cost of its own tokens."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from qonnx_core.arguments import check_integer
from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.loading import ModelSource, load_model, require_source
from qonnx_core.graph.interface import TensorInfo, describe_inputs
from qonnx_core.memory import collected_at_the_end
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu
from qonnx_runtime._backends.library import library_path
from qonnx_runtime._backends.rewriting import kernels_in
from qonnx_runtime._decoding.in_place import (
    CACHE,
    CACHE_TYPES,
    CHUNK_TOKENS,
    PAST_LENGTH,
    keep_cache_in_place,
)
from qonnx_runtime._decoding.last_logits import FIRST_KEPT, keep_last_logits
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._session.options import private_options
from qonnx_runtime._stock import NO_OPTIMIZATION, open_session

_PAST, _PRESENT = "past_key_values", "present"
_MASK, _POSITIONS = "attention_mask", "position_ids"


@dataclass
class Cache:
    """What one batch of texts has left in one `Decoder`. Only one thread may step it at a time."""

    _owner: object = field(repr=False)
    # For each token so far, 1, or 0 for padding.
    mask: np.ndarray | None = None
    _buffer: np.ndarray | None = field(default=None, repr=False)
    # What is fed back as it came, for layers whose attention is not ours.
    _fed: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return 0 if self.mask is None else self.mask.shape[1]

    def copy(self) -> "Cache":
        """To go on from the same tokens in two ways."""
        return replace(self, _buffer=None if self._buffer is None else self._buffer.copy())

    __copy__ = copy


class Decoder:
    """Steps through a file with a key-value cache, on the CPU, as `Session(same_bits=False)` would.

    Args:
        model: The path of such a file, its bytes, or an `onnx.ModelProto`.
        cache: The type in which keys and values are kept: "float16", "float32" or "int8".
        threads: Threads for one operator. By default onnxruntime chooses.
        session_options: As for `onnxruntime.InferenceSession`. They are not changed.

    Attributes:
        kernels: For each node that runs on one of our kernels, that kernel's name.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        cache: str = "float16",
        threads: int | None = None,
        session_options: ort.SessionOptions | None = None,
    ) -> None:
        if not isinstance(cache, str) or cache not in CACHE_TYPES:
            raise QonnxError(f"Expected cache to be one of {tuple(CACHE_TYPES)}, not {cache!r}.")
        options = private_options(session_options)
        options.register_custom_ops_library(library_path())
        if threads is not None:
            options.intra_op_num_threads = check_integer("threads", threads, 0, 2**16)
        with collected_at_the_end():
            loaded = require_source(load_model(model))
            declared = {info.name: info for info in describe_inputs(loaded)}
            names = (str(value.name) for value in loaded.graph.outputs)
            links = {name: name.replace(_PRESENT, _PAST, 1) for name in names}
            self._links = {a: b for a, b in links.items() if a != b and b in declared}
            if not self._links:
                raise QonnxError(
                    f"The file has no key-value cache: no output '{_PRESENT}.*' has an input "
                    f"'{_PAST}.*'. Export it with use_cache=True, or run it in Session."
                )
            self._pasts = {name: declared.pop(name) for name in self._links.values()}
            self._inputs = tuple(declared.values())
            rewritten = rewrite_for_cpu(loaded, options, same_bits=False).model
            self._layout = keep_cache_in_place(rewritten.graph, self._links, cache)
            keep_last_logits(rewritten.graph)
            NameFixPass()(RemoveUnusedNodesPass()(rewritten).model)
            self.kernels: dict[str, str] = kernels_in(rewritten)
            settings = {"graph_optimization_level": NO_OPTIMIZATION, "enable_mem_pattern": False}
            self._session = open_session(rewritten, options, **settings)
        self._taken = {x.name for x in self._session.get_inputs()}
        self._outputs = [str(rewritten.graph.outputs[0].name), *self._links]

    def new_cache(self) -> Cache:
        return Cache(self)

    def step(
        self,
        cache: Cache,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        keep: int = 1,
        **inputs: Any,
    ) -> np.ndarray:
        """Append tokens to `cache`, and return the logits of the last `keep`, or with 0 of all.

        `input_ids` is [batch, tokens], and `attention_mask` has 0 for each of them that is padding.
        `inputs` are the file's others, such as an encoder's results. After an error, the cache
        holds what it held before.
        """
        if not isinstance(cache, Cache) or cache._owner is not self:
            raise QonnxError(
                "Expected a cache from this decoder's new_cache() as the first argument."
            )
        first = -check_integer("keep", keep, 0, 2**31)
        mask = _longer_mask(cache.mask, np.shape(input_ids)[:2], attention_mask)
        made = {_MASK: mask, _POSITIONS: (mask.cumsum(1) - 1).clip(min=0)[:, len(cache) :]}
        made = {x.name: made[x.name].astype(x.dtype) for x in self._inputs if x.name in made}
        feeds = bind(self._inputs, [input_ids], made | inputs)
        for name in self._links.values():
            feeds[name] = cache._fed[name] if cache._fed else _empty(self._pasts[name], len(mask))
        buffer = self._with_room(cache._buffer, *mask.shape)
        own = {CACHE: buffer, PAST_LENGTH: np.array([len(cache)]), FIRST_KEPT: np.array([first])}
        feeds |= {name: x for name, x in own.items() if name in self._taken}
        try:
            logits, *present = self._session.run(self._outputs, feeds)
        except Exception as error:
            remedy = 'Pass cache="float32".' if "float16" in str(error) else "Check the token ids."
            raise QonnxError(
                f"The step failed after {len(cache)} tokens ({brief(error)}). {remedy}"
            ) from error
        cache.mask, cache._buffer = mask, buffer
        cache._fed = dict(zip(self._links.values(), present, strict=True))
        return logits[:, first:]

    def _with_room(self, buffer: np.ndarray | None, batch: int, tokens: int) -> np.ndarray:
        """It doubles, so that each token is copied once on average."""
        held, needed = 0 if buffer is None else buffer.shape[2], -(-tokens // CHUNK_TOKENS)
        if buffer is not None and held >= needed:
            return buffer
        shape = batch, self._layout.slots, max(2 * held, needed + 1), self._layout.chunk_bytes
        larger = _aligned_zeros(shape)
        if buffer is not None:
            larger[:, :, :held] = buffer
        return larger


def _aligned_zeros(shape: tuple[int, ...], line: int = 64) -> np.ndarray:
    """A vector that straddles two cache lines takes twice as long to load."""
    size = int(np.prod(shape))
    spare = np.zeros(size + line, np.uint8)
    return spare[-spare.ctypes.data % line :][:size].reshape(shape)


def _longer_mask(earlier: np.ndarray | None, shape: tuple[int, ...], given: Any) -> np.ndarray:
    if len(shape) != 2 or 0 in shape or (earlier is not None and len(earlier) != shape[0]):
        rows = "batch" if earlier is None else len(earlier)
        raise QonnxError(f"Expected input_ids of shape [{rows}, tokens], but got {list(shape)}.")
    new = np.ones(shape, np.int64) if given is None else np.asarray(given).astype(np.int64)
    if new.shape != shape:
        raise QonnxError(
            f"Expected attention_mask to cover the new tokens alone, with the shape {list(shape)}, "
            f"but got {list(new.shape)}. The cache has the earlier ones."
        )
    return new if earlier is None else np.concatenate([earlier, new], 1)


def _empty(info: TensorInfo, batch: int) -> np.ndarray:
    sizes = [size if isinstance(size, int) else 0 for size in info.shape or ()]
    return np.zeros([batch, *sizes[1:]], info.dtype)
