"""Feed calibration data to a PyTorch model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qonnx_core.calibration.data import CalibrationData
from qonnx_core.errors import QonnxError, brief
from qonnx_torch._quantize.calibration.calls import CallLog
from qonnx_torch._quantize.interception.sites import Handler, handled_by
from qonnx_torch._quantize.running import floats_in, in_eval_mode, tensors_in
from qonnx_torch._support.trees import as_dicts, in_classes_of

Forward = Callable[[Any, Any], object]
# A batch, after its index.
Batch = tuple[int, Any]


class Batches(CalibrationData[Any]):
    def __init__(self, batches: Iterable[Any], forward: Forward | None, verbose: bool) -> None:
        self.forward = forward or _call
        self.calls = CallLog()
        # Iterating over a tensor would strip its batch axis.
        if isinstance(batches, torch.Tensor | Mapping):
            batches = [batches]
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise QonnxError(
                f"Expected batches to be a list, a DataLoader or another iterable, but got a "
                f"{type(batches).__name__}."
            )
        super().__init__(batches, verbose)

    def arrays(self, batch: Any) -> list[Tensor]:
        return [x for x in tree_leaves(as_dicts(batch)) if isinstance(x, Tensor) and _is_dense(x)]

    def copy(self, batch: Any, part: Callable[[Any], Any] = lambda x: x) -> Any:
        def cloned(x: Tensor) -> Tensor:
            return (part(x) if _is_dense(x) else x).clone()

        return in_classes_of(batch, tree_map_only(Tensor, cloned, as_dicts(batch)))

    def run(
        self, model: nn.Module, batch: Batch, handler: Handler, with_gradients: bool = False
    ) -> dict[str, Tensor]:
        """The float tensors that `forward` returns, by name.

        If there are none, as from `generate`, those of the model's first call. Later calls get
        other tokens once a single one differs, and so cannot be compared. If that has none either,
        its labels.
        """
        (index, data), first = batch, list[Any]()

        def keep_first(_: nn.Module, args: Any, result: Any) -> None:
            if not first:
                first.append(result)

        try:
            with (
                in_eval_mode(model),
                torch.set_grad_enabled(with_gradients),
                handled_by(handler),
                self.calls.watching(model),
                model.register_forward_hook(keep_first),
            ):
                # A forward that works in place must not change the user's data.
                result = self.forward(model, self.copy(data))
            own = first.pop() if first else None
            return floats_in(result) or floats_in(own) or dict(tensors_in(own))
        except QonnxError as error:
            raise QonnxError(f"On batch {index}, {error}") from error
        except Exception as error:
            raise QonnxError(
                f"The model failed on batch {index} ({brief(error)}). A batch is a tensor, a tuple "
                "of positional arguments or a dict of keywords. For anything else, such as "
                "(images, labels), pass forward=lambda model, batch: model(batch[0])."
            ) from error


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


def _call(model: nn.Module, batch: Any) -> object:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)
