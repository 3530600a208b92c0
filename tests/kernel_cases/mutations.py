"""Spoil valid cases."""

import numpy as np

from kernel_cases.case import SPECIAL, Case


def mutated(cases, count):
    """Nodes with one attribute or shape spoiled. Each may be refused, but must not crash."""
    random, small = np.random.default_rng(0), [c for c in cases if c.inputs[0].size < 3000]
    numbers = [-(2**63), -1, 0, 1, 2, 3, 255, 256, 2**31, 2**63 - 1]
    for index in random.integers(len(small), size=count):
        case = small[index]
        inputs, attributes = list(case.inputs), dict(case.attributes)
        name = random.choice([*attributes, None, None])
        if name is None:
            place = random.integers(len(inputs))
            shape = list(inputs[place].shape) or [1]
            shape[random.integers(len(shape))] = random.choice([0, 1, 2, 5])
            shape = [shape, shape, shape[1:], [1, *shape]][random.integers(4)]
            inputs[place] = np.resize(inputs[place], shape)
        elif isinstance(old := attributes.pop(name), float):
            attributes[name] = float(random.choice(SPECIAL))
        elif isinstance(old, list):
            attributes[name] = [int(random.choice(numbers)), *old[random.integers(3) :]]
        elif random.integers(8):
            attributes[name] = int(random.choice(numbers))
        yield Case(case.op, inputs, None, attributes)
