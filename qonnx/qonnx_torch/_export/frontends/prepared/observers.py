"""Freeze the observers of a prepared model, which would go on changing its ranges."""

from functools import partial
from typing import Any

from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_torch._support.copying import describe_module


def freeze_observers(model: nn.Module) -> list[str]:
    """Edit `model`, and return what the user should know."""
    running, bare = [], []
    inner: set[int] = set()
    for path, module in model.named_modules():
        if _derives_from(module, "FakeQuantizeBase"):
            inner.update(map(id, module.modules()))
            is_blank = _lacks_range(module)
            if _has_broken_scale(module):
                module.register_forward_pre_hook(partial(_refuse_scale, path))
            switches = [getattr(module, n, None) for n in ("observer_enabled", "static_enabled")]
            for switch in switches:
                if switch is not None and switch.any():
                    running.append(path)
                    switch.zero_()
        elif _derives_from(module, "ObserverBase") and id(module) not in inner:
            is_blank = _never_saw_data(module)
            module.forward = _unchanged
            bare.append(path)
        else:
            continue
        # Many are never called, such as that of a block without a shortcut.
        if is_blank:
            module.register_forward_pre_hook(partial(_refuse, path))
    notes = []
    if running:
        notes.append(
            f"Observers such as '{running[0]}' are still running. The file has their ranges as "
            "they stand."
        )
    if bare:
        notes.append(f"Observers such as '{bare[0]}' only watch. Convert the model to quantize it.")
    return notes


def _derives_from(module: nn.Module, name: str) -> bool:
    """torch.ao and torchao each have these classes, and either package may be absent."""
    return any(
        kind.__name__ == name and kind.__module__.startswith(("torch.ao.", "torchao."))
        for kind in type(module).__mro__
    )


def _never_saw_data(observer: Any) -> bool:
    least = getattr(observer, "min_val", None)
    return least is not None and bool((least == float("inf")).all())


def _lacks_range(fake: Any) -> bool:
    if not fake.fake_quant_enabled.any():
        return False
    if not _never_saw_data(getattr(fake, "activation_post_process", None)):
        return False
    if _derives_from(fake, "FusedMovingAvgObsFakeQuantize"):
        return True
    # The others keep a scale that was loaded, learned or set by hand.
    scale = getattr(fake, "scale", None)
    return scale is None or bool((scale == 1).all() and (fake.zero_point == 0).all())


def _has_broken_scale(fake: Any) -> bool:
    # Other kinds may clamp the scale, or compute it anew.
    if type(fake).__name__ != "FakeQuantize" or not _derives_from(fake, "FakeQuantize"):
        return False
    return bool(fake.fake_quant_enabled.any() and not (fake.scale > 0).any())


def _unchanged(x: Any) -> Any:
    return x


def _refuse_scale(path: str, module: nn.Module, args: Any) -> None:
    raise QonnxError(
        f"The scale of {describe_module(path, module)} is zero, negative or NaN, which no observer "
        "gives. Calibrate again, or load a checkpoint from before it broke."
    )


def _refuse(path: str, module: nn.Module, args: Any) -> None:
    raise QonnxError(
        f"The observer {describe_module(path, module)} never saw data, so it has no range. Run "
        "typical inputs through the model with its observers on, and export again."
    )
