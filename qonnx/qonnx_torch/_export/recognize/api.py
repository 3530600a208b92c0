"""Recognize the quantizers and hard activations of a captured graph."""

from qonnx_core.scheme.quantizers import RoundingStep
from qonnx_torch._export.capture.program import Capture, module_of, place_of
from qonnx_torch._export.capture.rounding import data_nodes, is_rounding, operator_of, ranking_of
from qonnx_torch._export.recognize.activations.float8 import find_float8
from qonnx_torch._export.recognize.activations.hard_activations import find_hard_activations
from qonnx_torch._export.recognize.activations.nonuniform import may_quantize
from qonnx_torch._export.recognize.activations.search import QuantizerSearch
from qonnx_torch._export.recognize.constants import find_constants
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.recognize.symbolic.dataflow import beside_rounding
from qonnx_torch._export.recognize.symbolic.formulas import Formulas
from qonnx_torch._export.recognize.weights.search import find_weights
from qonnx_torch._layers.dynamic import DYNAMIC_OPERATORS, QUANTIZE_DYNAMICALLY, RECUR


def recognize(capture: Capture, exact: bool) -> Findings:
    """Weights and FP8 get their placeholders here. `Findings.apply` puts in all the others."""
    graph = capture.graph
    constants = find_constants(capture)
    findings = Findings()
    find_weights(capture, constants, findings, exact)
    find_float8(capture, constants.values)
    formulas, data = Formulas(constants.values), data_nodes(graph, capture.inputs)
    nodes = [node for node in graph.nodes if node in data]
    bits_count = data if exact else beside_rounding(graph, after=False)
    on_grid = data if exact else beside_rounding(graph, after=True)

    for node, hard in find_hard_activations(nodes, formulas).items():
        # Between two quantizers, another last bit would move every value of one level.
        if hard.same_bits or node not in bits_count or node not in on_grid:
            findings.hard_activations[node] = hard
    for node in findings.hard_activations:
        formulas.cut(node)

    search = QuantizerSearch(capture, formulas, findings, data, bits_count)
    needed = findings.needed_nodes(graph)
    for node in filter(needed.__contains__, nodes):
        search.visit(node)

    needed = findings.needed_nodes(graph) - {*findings.quantizers, *findings.hard_activations}
    for node in filter(needed.__contains__, nodes):
        if operator := operator_of(node) if is_rounding(node) else ranking_of(node):
            name = capture.names.unique(module_of(node), operator.__name__)
            findings.steps[node] = RoundingStep(name)
    findings.suspects += [f"the step {place_of(node)}" for node in nodes if may_quantize(node)]
    for node in graph.nodes:
        if node.target in DYNAMIC_OPERATORS:
            is_input = node.target is not QUANTIZE_DYNAMICALLY or node.args[0] is node.args[1]
            role = "state" if node.target is RECUR else "input" if is_input else "output"
            node.args = *node.args[:-1], capture.names.unique(module_of(node), role)
    return findings
