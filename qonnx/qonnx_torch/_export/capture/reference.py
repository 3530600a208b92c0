"""The user's model as the reference: a private copy, in eval mode, on the CPU."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from qonnx_core.errors import QonnxError, brief
from qonnx_core.text import listed
from qonnx_torch._export.capture.axes import Axis, default_axes, requested_axes
from qonnx_torch._export.capture.exported import as_module, switch_to_eval
from qonnx_torch._export.capture.signature import Inputs, named_arguments, result_parts
from qonnx_torch._export.capture.steps import NamedInputs, Part, Steps
from qonnx_torch._export.frontends.base import Context
from qonnx_torch._export.frontends.registry import Frontends
from qonnx_torch._support.conventions import TARGETS, is_cache
from qonnx_torch._support.copying import moved_to_cpu, private_copy
from qonnx_torch._support.devices import point_at_the_cpu
from qonnx_torch._support.example_inputs import varied_axes
from qonnx_torch._support.exclusive import one_thread_at_a_time
from qonnx_torch._support.module_scope import ModuleScope, current_line, raising_line
from qonnx_torch._support.notices import collected_notices
from qonnx_torch._support.plain_calls import HeldWeights, plain_call
from qonnx_torch._support.torch_internals import forget_the_trace, unwrapped

Exportable = nn.Module | ExportedProgram


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """Undo whatever the caller has switched on that changes PyTorch's arithmetic."""
    with one_thread_at_a_time(), contextlib.ExitStack() as stack:
        stack.callback(forget_the_trace)
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


class Reference:
    def __init__(
        self,
        model: Exportable,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        copies: dict[int, Any] | None = None,
        part: Part | None = None,
    ) -> None:
        """With a `part`, the model is called with its key-value cache."""
        if isinstance(model, ExportedProgram) and args is None and kwargs is None:
            args, kwargs = model.example_inputs or (None, None)
        self.model = moved_to_cpu(private_copy(unwrapped(as_module(model)), copies)).requires_grad_(
            False
        )
        point_at_the_cpu(self.model)
        switch_to_eval(self.model)
        for module in self.model.modules():
            if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
                module.forward = module.module.__call__  # type: ignore[method-assign]
        self._steps = part and Steps(self.model, named_arguments(self.model, args, kwargs), part)
        self.inputs = self._steps.prompt if self._steps else Inputs(self.model, args, kwargs)
        self.scope = ModuleScope(self.model)
        for name, tensor in self.model.named_parameters():
            if type(tensor) is nn.Parameter and tensor.is_floating_point() and tensor.isnan().any():
                raise QonnxError(f"The parameter '{name}' holds NaN. Load a checkpoint without it.")
        on_the_example = partial(self.run, self.inputs.tensors)
        context = Context(self.model, self.scope, self.inputs.given, on_the_example)
        self.warnings, self.notes, self.declared = context.warnings, context.notes, context.declared
        self._held: HeldWeights | None = None
        self.frontends = Frontends(context)
        self.frontends.prepare()
        if self._steps:
            # Some twenty short calls follow, where rounding weights is nearly all the work.
            self._held = HeldWeights()
            self.inputs = self._steps.example(self._run_on)
        elif args is None and not kwargs:
            self._leave_out_labels()
        self.outputs = self.run(self.inputs.tensors, check=True)
        if any(map(is_cache, result_parts(self.inputs.first_result))):
            self.notes.append("The file takes and gives no key-value cache. See use_cache.")
        self._require_same_answer_twice()

    def axes(self, dynamic_shapes: Any) -> list[Axis]:
        if isinstance(self.inputs, NamedInputs):
            if dynamic_shapes is not None:
                raise QonnxError(
                    "With a cache, the batch and the lengths are dynamic already. Leave "
                    "dynamic_shapes out."
                )
            return self.inputs.axes
        if dynamic_shapes is not None:
            return requested_axes(self.inputs, dynamic_shapes)
        varied = varied_axes(self.model)
        has_varied = any(group is not None for groups in varied for group in groups)
        names = Inputs(self.model, None, None).names if has_varied else []
        return default_axes(self.inputs, dict(zip(names, varied, strict=False)))

    def share_weights(self, constants: Iterable[Tensor]) -> None:
        """Those of a captured graph."""
        self._held = self._held and HeldWeights(constants)

    def inputs_of(self, args: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
        """Those of another call."""
        if self._steps:
            return self._steps.inputs(named_arguments(self.model, args, kwargs), self._run_on)
        return Inputs(self.model, args, kwargs)

    def call(
        self, tensors: Sequence[Tensor], check: bool = False, inputs: Inputs | None = None
    ) -> dict[str, Tensor]:
        forward = partial((inputs or self.inputs).call, self.model, tensors)
        with collected_notices() as notices:
            outputs = self.frontends.call(forward, check)
        self.warnings += [text for text in notices if text not in self.warnings]
        return outputs

    def run(
        self, tensors: Sequence[Tensor], check: bool = False, inputs: Inputs | None = None
    ) -> dict[str, Tensor]:
        try:
            with self.scope.watching(), plain_call(self._held):
                return {k: v.clone() for k, v in self.call(tensors, check, inputs).items()}
        except QonnxError:
            raise
        except Exception as error:
            given = "; ".join(f"{str(t.dtype)[6:]}{list(t.shape)}" for t in tensors)
            remedy = (
                self.frontends.explain(error) or "Pass inputs that the model takes in eval mode."
            )
            raise QonnxError(
                f"PyTorch itself fails on the example inputs ({given}), in "
                f"{self.scope.module}{raising_line(error)}: {brief(error)} {remedy}"
            ) from error

    def _leave_out_labels(self) -> None:
        """Only if the loss is all that they change: a generator may take labels too."""
        arguments = self.inputs.arguments
        rest = {name: value for name, value in arguments.items() if name not in TARGETS}
        if len(rest) == len(arguments) or not rest:
            return
        known = len(self.warnings)
        with contextlib.suppress(QonnxError):
            labelled = self._run_on(self.inputs).values()
            plain = set(map(_digest, self._run_on(inputs := Inputs(self.model, (), rest)).values()))
            lost = [y for y in labelled if _digest(y) not in plain]
            if not any(y.ndim for y in lost):
                self.inputs = inputs
                unused = listed([name for name in arguments if name not in rest])
                self.notes.append(f"The file gives no loss, and so does not take {unused}.")
        # The call that is exported repeats those that are true of it.
        del self.warnings[known:]

    def _run_on(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.run(inputs.tensors, inputs=inputs)

    def _require_same_answer_twice(self) -> None:
        self._disturb(2)
        again = self.run(self.inputs.tensors)
        if list(map(_digest, again.values())) == list(map(_digest, self.outputs.values())):
            return
        with _CallLog(self.scope) as first:
            self.run(self.inputs.tensors)
        self._disturb(4)
        with _CallLog(self.scope) as second:
            self.run(self.inputs.tensors)
        where = next((a for a, b in zip(first.calls, second.calls, strict=False) if a != b), None)
        raise QonnxError(
            "The model gives other outputs each time it sees the same inputs, even in eval mode, "
            f"so no file can match it. It starts in {where[0] if where else 'its first calls'}. "
            "Turn off random rounding or noise, and freeze any range that still follows the data."
        )

    def _disturb(self, factor: int) -> None:
        """Show the model larger values, which move any range that is still being observed."""
        tensors = [x * factor if x.is_floating_point() else x for x in self.inputs.tensors]
        with contextlib.suppress(QonnxError):
            self.run(tensors)


class _CallLog(TorchFunctionMode):
    def __init__(self, scope: ModuleScope) -> None:
        super().__init__()
        self.calls: list[tuple[str, bytes]] = []
        self._scope = scope

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor and not result.is_quantized and "empty" not in func.__name__:
            place = ", at ".join(filter(None, (self._scope.module, current_line())))
            self.calls.append((place, _digest(result)))
        return result


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().flatten().view(torch.uint8).numpy().data).digest()
