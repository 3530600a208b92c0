"""Without gradients, use a rounded weight again until what it was made from changes."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from qonnx_torch._support.plain_calls import held_weights


@dataclass(frozen=True)
class _Entry:
    stamps: list[object]
    fingerprints: list[Tensor]
    rounded: Tensor


# Outside the modules, so that no copy and no pickle of a model holds it.
_entries = WeakIdKeyDictionary()


def reused(
    module: nn.Module,
    key: Hashable,
    sources: list[Tensor | None],
    compute: Callable[[], Tensor],
    private: Tensor | None = None,
) -> Tensor:
    """The result of `compute`, which depends on `sources` and on `private`.

    A write through `.data` leaves no trace but in the values, so those of `sources` are read on
    each call. Nobody writes to `private` in that way.
    """
    if private is not None and private.is_inference():
        sources = [*sources, private]
    tensors = [tensor for tensor in sources if tensor is not None]
    # Export has to see the rounding happen.
    held = held_weights()
    is_watched = has_torch_function(tensors) and held is None
    if torch.is_grad_enabled() or is_watched or torch.jit.is_tracing():
        forget(module)
        return compute()
    stamps: list[object] = [t if t is None else (t.shape, t.dtype, t.device) for t in sources]
    stamps += [_stamp(t) for t in (sources[0], private) if t is not None]
    fingerprints = [_fingerprint(tensor) for tensor in tensors]
    own = _entries.setdefault(module, {})
    entry = own.get(key)
    if (
        entry is None
        or entry.stamps != stamps
        or not all(map(torch.equal, entry.fingerprints, fingerprints))
    ):
        rounded = compute()
        own[key] = entry = _Entry(stamps, fingerprints, held.shared(rounded) if held else rounded)
    return entry.rounded


def forget(module: nn.Module) -> None:
    _entries.pop(module, None)


def _stamp(tensor: Tensor) -> object:
    """A weight that is computed anew on each call has a new address, but no count of writes."""
    count = 0 if tensor.is_inference() else tensor._version
    # Asking for the address itself would end the sharing of a weight that export has borrowed.
    return count, id(tensor.untyped_storage()) if count else None


def _fingerprint(tensor: Tensor) -> Tensor:
    """One pass over the values, whose result moves with their size, their sign and their order."""
    if tensor.ndim < 2:
        return tensor.clone()
    rows = tensor.flatten(1).float()
    # Autocast leaves a call with `out` alone.
    return torch.mv(rows, _probe(rows.shape[1], rows.device), out=rows.new_empty(len(rows)))


@functools.lru_cache(maxsize=256)
def _probe(size: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (1 + torch.rand(size, generator=generator, dtype=torch.float32, device="cpu")).to(device)
