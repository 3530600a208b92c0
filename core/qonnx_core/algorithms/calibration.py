"""What an algorithm works with, and what a framework has to supply for that."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from qonnx_core.algorithms.histogram import Histogram
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.sqnr import (
    OutputError,
    Outputs,
    compare,
    probabilities_in,
    with_logarithms,
    worst_score,
)
from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import Plan, PlannedActivation, PlannedLayer, Quantizer

Ranges = Literal["least_error", "min_max", "percentile"]

# Noise that is measured on this many values is off by about 0.8 dB, and on fewer by more.
_FEW_VALUES = 64


class Data(enum.Enum):
    """Which of the calibration batches to run."""

    FIRST = enum.auto()
    # The start of the data, which is kept in memory.
    SAMPLE = enum.auto()
    # A stream, which can be read only once.
    ALL = enum.auto()


class Observer:
    """Sees the float model's tensors, as float32 with zeros for NaN. It must not keep them."""

    def __init__(self, wanted: Iterable[Quantizer]) -> None:
        self.wanted = frozenset(wanted)

    def activation(self, activation: PlannedActivation, x: np.ndarray) -> None:
        """`x` is what it would round: its factors, or its layer's smoothing, are applied."""

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        """`given` is without the smoothing."""


class Runner(ABC):
    """Runs one model on calibration data, with the numbers that `plan` holds at the time."""

    plan: Plan
    # Whether `outputs` runs other batches than `in_sequence` does.
    holds_out = False

    @abstractmethod
    def store(self) -> None:
        """Give the model the plan's numbers, once they are final."""

    @abstractmethod
    def observe(self, observer: Observer, data: Data, label: str) -> None:
        """Run in float. `label` is for a progress bar."""

    @abstractmethod
    def outputs(self, active: Collection[Quantizer], whole_sample: bool = False) -> list[Outputs]:
        """The outputs on the measured batches, or on all, with these quantizers alone at work.

        Unless those are all, `fitted` is ignored: it makes up for errors that are then not made.
        """

    @abstractmethod
    def in_sequence(
        self, layers: Collection[PlannedLayer]
    ) -> Iterator[tuple[PlannedLayer, int, Iterable[tuple[LayerInput, LayerInput]]]]:
        """Each layer as it is reached, with the count of its calls and what each is given.

        That comes twice, with the smoothing applied to input and weight: as the layer's kernel
        gets it in the quantized model, and in float.
        What the caller changes in a layer holds for the inputs of the later ones.
        """


@dataclass(frozen=True)
class CalibrationOptions:
    ranges: Ranges = "least_error"
    percentile: float = 99.99

    def __post_init__(self) -> None:
        if self.ranges not in get_args(Ranges):
            raise QonnxError(
                f"Expected ranges to be one of {get_args(Ranges)}, not {self.ranges!r}."
            )
        if not isinstance(self.percentile, int | float) or not 50 < self.percentile <= 100:
            raise QonnxError(
                f"Expected percentile to be above 50 and at most 100: {self.percentile!r}."
            )


class Calibration:
    """One run of the algorithms. An algorithm is a function that takes this and edits `plan`."""

    def __init__(self, runner: Runner, options: CalibrationOptions) -> None:
        self.runner, self.plan, self.options = runner, runner.plan, options

    @cached_property
    def histograms(self) -> dict[PlannedActivation, Histogram]:
        """Of all the data. Whatever rescales an activation has to run before the first use."""
        counter = _Counter(self.plan.activations)
        self.runner.observe(counter, Data.ALL, "Calibrating")
        return counter.histograms

    @cached_property
    def float_outputs(self) -> list[Outputs]:
        return self.runner.outputs(())

    def measure(self, active: Collection[Quantizer] | None = None) -> dict[str, OutputError]:
        """To choose by: each output's error with these quantizers at work, or with all."""
        actual = self.runner.outputs(self.plan.quantizers if active is None else active)
        return self._compared(actual, self.float_outputs)

    def measure_enough(self) -> dict[str, OutputError]:
        """The same with all at work, but on the whole sample if the outputs have few values."""
        if sum(y.size for outputs in self.float_outputs for y in outputs.values()) >= _FEW_VALUES:
            return self.measure()
        actual = self.runner.outputs(self.plan.quantizers, whole_sample=True)
        return self._compared(actual, self._float_outputs_of_sample)

    @cached_property
    def _float_outputs_of_sample(self) -> list[Outputs]:
        return self.runner.outputs((), whole_sample=True)

    def _compared(self, actual: list[Outputs], exact: list[Outputs]) -> dict[str, OutputError]:
        names = self._probabilities
        return compare(with_logarithms(actual, names), with_logarithms(exact, names))

    @cached_property
    def _probabilities(self) -> set[str]:
        """Near 0 or 1 they hide any error, so the few unsure ones would decide by chance."""
        return probabilities_in(self.float_outputs)

    @cached_property
    def final_errors(self) -> dict[str, OutputError]:
        """Ask once all algorithms have run."""
        return compare(self.runner.outputs(self.plan.quantizers), self.float_outputs)

    @cached_property
    def score(self) -> float:
        """Then too: that of the worst output, as `measure` judges it."""
        return worst_score((self.measure() if self._probabilities else self.final_errors).values())

    @cached_property
    def scores_alone(self) -> dict[str, float]:
        """Then too: for each scope, the SQNR with its quantizers alone at work."""
        return self.measure_alone({layer.scope for layer in self.plan.layers})

    def measure_alone(self, scopes: Collection[str]) -> dict[str, float]:
        return {
            scope: worst_score(self.measure(own).values())
            for scope, own in self.plan.quantizers_by_scope().items()
            if scope in scopes
        }


class _Counter(Observer):
    def __init__(self, wanted: Iterable[Quantizer]) -> None:
        super().__init__(wanted)
        self.histograms: dict[PlannedActivation, Histogram] = {}

    def activation(self, activation: PlannedActivation, x: np.ndarray) -> None:
        if activation not in self.histograms:
            self.histograms[activation] = Histogram()
        self.histograms[activation].add(activation.live_part(x))
