"""The algorithms, in the order in which they run. A new one needs its file, and a line here."""

from qonnx_core.algorithms.bias_correction import correct_biases
from qonnx_core.algorithms.calibration import Calibration
from qonnx_core.algorithms.equalization import equalize
from qonnx_core.algorithms.gptq import round_with_gptq
from qonnx_core.algorithms.ranges import choose_ranges
from qonnx_core.algorithms.reduced_range import reduce_ranges
from qonnx_core.algorithms.smoothquant import smooth

ALGORITHMS = (
    # These rescale activations, so they come before anything that counts their values.
    equalize,
    smooth,
    # It bounds the weights' codes, on which their mean errors depend.
    reduce_ranges,
    correct_biases,
    # It judges by the model's outputs, so the weights and biases have to stand.
    choose_ranges,
    # It fits the weights to the inputs as they are finally rounded.
    round_with_gptq,
)


def run_algorithms(calibration: Calibration) -> None:
    for algorithm in ALGORITHMS:
        algorithm(calibration)
    calibration.runner.store()
