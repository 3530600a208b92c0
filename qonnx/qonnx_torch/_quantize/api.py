"""`quantize`: trace the model, place quantizers, and calibrate them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from qonnx_runtime import QonnxError
from qonnx_torch._copying import Model, private_copy
from qonnx_torch._example_inputs import remember_inputs
from qonnx_torch._quantize import state
from qonnx_torch._quantize.batches import Forward, peek, run_batch
from qonnx_torch._quantize.calibration import Calibration
from qonnx_torch._quantize.dataflow import Dataflow
from qonnx_torch._quantize.methods import MethodFinder
from qonnx_torch._quantize.placement import Activation, Placement
from qonnx_torch._quantize.saturation import SaturationTrial, weight_limits
from qonnx_torch._quantize.summary import summarize
from qonnx_torch._quantize.wrapper import wrap_method
from qonnx_torch._validation import check_integer


def quantize(
    model: Model,
    batches: Iterable[Any],
    *,
    weight_bits: int = 8,
    activation_bits: int = 8,
    forward: Forward | None = None,
    verbose: bool = True,
) -> Model:
    """A calibrated, trainable copy of `model`, of the same class, that rounds as its file will.

    Args:
        model: A float model. It is not changed.
        batches: Typical inputs, read once. Each is a tensor, a tuple of positional arguments or
            a dict of keywords.
        weight_bits: From 2 to 16, for every Conv and Linear weight.
        activation_bits: From 2 to 16, for their inputs. Other activations keep at least 8.
        forward: How to call the model on any other kind of batch, such as
            `lambda model, batch: model(batch[0])`.
        verbose: Print a summary.
    """
    largest_code = 2 ** (check_integer("weight_bits", weight_bits, 2, 16) - 1) - 1
    top = 2 ** check_integer("activation_bits", activation_bits, 2, 16) - 1
    qmodel = private_copy(model)
    if any(state.recipe_of(module) is not None for module in qmodel.modules()):
        raise QonnxError("The model is quantized already. Pass the float model that it came from.")
    first, batches = peek(batches)
    modes = [(module, module.training) for module in qmodel.modules()]
    qmodel.eval()

    placement = _place_quantizers(qmodel, first, forward)
    calibration, count = Calibration(qmodel, placement), 0
    for count, batch in enumerate(batches, 1):
        run_batch(qmodel, forward, calibration, batch, count - 1)
    tops = {a: top if a.feeds_layer else max(top, 255) for a in placement.activations}
    if (largest_code, top) == (127, 255):
        trial = SaturationTrial(placement, calibration.histograms, largest_code)
        run_batch(qmodel, forward, trial, first)
        tops |= trial.best_tops()
    _store(qmodel, placement, calibration, tops, largest_code)

    for module, training in modes:
        module.training = training
    if verbose:
        print(summarize(qmodel, placement, count))
    return qmodel


def _place_quantizers(model: nn.Module, batch: Any, forward: Forward | None) -> Placement:
    recipes: dict[int, state.Recipe] = {}
    for module in model.modules():
        wrap_method(module, "forward")
        recipes[id(module)] = vars(module)[state.RECIPE] = {}
    methods = MethodFinder(model)
    with model.register_forward_pre_hook(remember_inputs, with_kwargs=True):
        run_batch(model, forward, methods, batch)
    for module, name in methods.found.values():
        wrap_method(module, name)

    dataflow = Dataflow(model)
    run_batch(model, forward, dataflow, batch)
    placement = Placement(dataflow.calls)
    if not placement.layers:
        raise QonnxError(
            f"{type(model).__name__} called no Conv or Linear layer on the first batch, so there "
            "is nothing to quantize. Check the model, the batches and `forward`."
        )
    for site in dataflow.sites:
        recipes[id(site.module)][site.key] = placement.steps.get(site.identity, {})
    return placement


def _store(
    model: nn.Module,
    placement: Placement,
    calibration: Calibration,
    tops: dict[Activation, int],
    largest_code: int,
) -> None:
    devices = calibration.devices
    with torch.inference_mode(False):
        for activation, top in tops.items():
            bounds = calibration.histograms[activation].best_range(top)
            device = devices[id(activation.module)]
            state.set_activation(activation.module, activation.name, bounds.to(device), top)
        for layer in placement.layers.values():
            if layer.name:
                top = max(tops[s] if isinstance(s, Activation) else s for s in layer.sources)
                limits = weight_limits(layer, largest_code, top).to(devices[id(layer.module)])
                state.set_weight_limits(layer.module, layer.name, limits)
        state.stamp_version(model, next(iter(devices.values()), torch.device("cpu")))
