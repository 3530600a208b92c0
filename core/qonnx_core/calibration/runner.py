"""What a framework supplies for calibration: a model with quantizers, and ways to run it."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.calibration.data import CalibrationData
from qonnx_core.calibration.sqnr import RUINED, Outputs, compare, worst_score
from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import Plan, PlannedActivation, PlannedLayer, Quantizer

Batches = Iterable[tuple[int, Any]]
# What each call of a layer is given: in the quantized model, and in float.
Calls = Iterable[tuple[LayerInput, LayerInput]]

_FEWEST_VALUES = 512


class Observer:
    """Sees the float model's tensors, in float32 with zeros for NaN, and before any factors."""

    def __init__(self, wanted: Iterable[Quantizer]) -> None:
        self.wanted = frozenset(wanted)

    def activation(self, activation: PlannedActivation, x: np.ndarray) -> None:
        """For a layer's own input, `x` is laid out as in `LayerInput`. It must not be kept."""

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        """Only the weight may be kept."""

    def batch_norm(self, layer: PlannedLayer, gain: np.ndarray) -> None:
        """A BatchNorm multiplies each channel of the layer's result by this."""


class Runner(ABC):
    """Runs one model with the numbers that `plan` holds at the time."""

    plan: Plan
    data: CalibrationData[Any]
    # The quantized model, as a user's metric takes it.
    model: Any

    @abstractmethod
    def observe(self, observer: Observer, batches: Batches) -> None:
        """Run in float."""

    @abstractmethod
    def store(self) -> None:
        """Give the model the plan's numbers. The methods below need that."""

    @abstractmethod
    def outputs(self, batches: Batches, in_float: bool = False) -> list[Outputs]:
        """The float outputs on each batch. Without any, labels or the scores before them."""

    @abstractmethod
    def mean_errors(self, batches: Batches) -> Iterator[dict[PlannedLayer, np.ndarray]]:
        """On each batch, what each channel of a layer with a `bias` lacks of its mean in float.

        Each layer is given that before the next one runs, so no error counts twice.
        """

    @abstractmethod
    def measure_noise(self, least_share: float) -> dict[str, float]:
        """What each of `plan.noise_sources()` adds at the outputs, in any common unit.

        Those with less than `least_share` of it all need not be told apart.
        """

    @abstractmethod
    def in_sequence(
        self, layers: Collection[PlannedLayer]
    ) -> Iterator[tuple[PlannedLayer, int, Calls]]:
        """Each layer as it is reached on the sample, with the count of its calls, and those.

        The smoothing is applied to input and weight. What the caller changes in a layer holds for
        the inputs of the later ones.
        """

    def few_samples(self, count: int, pieces: int) -> list[tuple[int, Any]]:
        """Part of the sample, in so many small batches. An image or a text counts as a sample."""
        data = self.data
        values = max((math.prod(x.shape[1:]) for x in data.arrays(data.first[1])), default=1)
        # Single rows of a table say too little.
        rows = max(count // pieces, _FEWEST_VALUES // max(values, 1))
        if cut := list(itertools.islice(data.pieces(rows), pieces)):
            with contextlib.suppress(QonnxError):
                self.outputs(cut[-1:], in_float=True)
                return cut
        # The first axis is no batch axis, or the model takes only one size.
        return data.spread_sample[:pieces]

    def noise_by_scope(self, least_share: float = 0) -> dict[str, float]:
        noise = self.measure_noise(least_share)
        return {scope: float(np.nan_to_num(n, nan=1e30, posinf=1e30)) for scope, n in noise.items()}

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether the float model's outputs stay about the same from one run to the next."""
        batches = self.few_samples(1, 1)
        runs = (self.outputs(batches, in_float=True) for _ in range(2))
        return worst_score(compare(*runs).values()) > RUINED + 5

    def warnings(self) -> Iterator[str]:
        """About the calibrated model, beyond what its outputs show."""
        return iter(())
