"""Placement on a graph that is written by hand, with no framework."""

from qonnx_core.placement.graph import Kind, Node, Weight, kind_of
from qonnx_core.placement.options import Options
from qonnx_core.placement.planner import Placement


def place(*operators, outputs=(), **rules):
    nodes = [Node("", Kind.OTHER, shape=(1, 8, 4, 4))]
    for index, operator in enumerate(operators):
        name = f"{operator}{index}"
        node = Node(operator, kind_of(operator), name, name, [nodes[-1]], shape=(1, 8, 4, 4))
        node.is_output = name in outputs or index == len(operators) - 1
        if operator == "Conv":
            node.weight = Weight(name, 64, 8, 8, takes_bias=True)
        nodes[-1].users.append(node)
        nodes.append(node)
    return Placement(nodes[1:], Options(weight_bits=4, activation_bits=4, rules=rules))


CHAIN = "Conv", "BatchNormalization", "Relu", "MaxPool", "Conv", "Sigmoid", "Conv"


def test_a_chain():
    placement = place(*CHAIN)
    assert list(placement.inputs) == ["Conv0"]
    bits = {key: activation.bits for key, activation in placement.outputs.items()}
    assert bits == {"Relu2": 4, "Conv4": 8, "Sigmoid5": 8, "Conv6": 8}
    assert [layer.weight_bits for layer in placement.plan.layers] == [8, 4, 8]
    (group,) = placement.plan.channel_groups
    assert group.activations == [placement.outputs["Relu2"]]
    assert group.readers == [placement.layers["Conv4"]]


def test_an_output_keeps_8_bits_and_its_scale():
    placement = place(*CHAIN, outputs=["MaxPool3"])
    assert (placement.outputs["Relu2"].bits, placement.inputs["Conv4"].bits) == (8, 4)
    assert not placement.plan.channel_groups
