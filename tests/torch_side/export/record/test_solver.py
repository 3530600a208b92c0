import itertools

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

from qonnx_torch._export.capture.conditions import symbol_of
from qonnx_torch._export.record.bounds import Bounds
from qonnx_torch._export.record.solver import Undecided, solve

h, w = symbol_of("h"), symbol_of("w")
NEAR = {"h": 16, "w": 16}


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([h > 10**9], {"h": 10**9 + 1, "w": 16}),
        ([h > 1000, sympy.Eq(PythonMod(h, 32), 0)], {"h": 1024, "w": 16}),
        ([sympy.Eq(w, 2 * h + 1), h > 70], {"h": 71, "w": 143}),
        ([sympy.Eq(FloorDiv(h, 4), 1), w < 2], {"h": 7, "w": 1}),
        ([h > 5, h < 5], None),
        ([2 * FloorDiv(h, 2) > h], None),
        ([Min(h, 100) > 100], None),
    ],
)
def test_the_nearest_solution_or_a_proof_that_there_is_none(conditions, expected):
    assert solve(conditions, NEAR) == expected


def test_a_search_that_ends_early_is_no_proof():
    with pytest.raises(Undecided):
        solve([sympy.Eq(PythonMod(h, 6), 0), sympy.Eq(PythonMod(h, 3), 1)], NEAR)


terms = st.recursive(
    st.sampled_from([h, w]) | st.integers(-9, 9).map(sympy.Integer),
    lambda inner: (
        st.builds(
            lambda f, a, b: f(a, b), st.sampled_from([sympy.Add, sympy.Mul, Min, Max]), inner, inner
        )
        | st.builds(
            lambda f, a, b: f(a, b),
            st.sampled_from([FloorDiv, PythonMod]),
            inner,
            st.integers(2, 7),
        )
    ),
    max_leaves=6,
)


@given(terms, terms, st.sampled_from([sympy.Lt, sympy.Ge, sympy.Eq]), st.integers(1, 20))
def test_bounds_hold_every_value_in_their_range(a, b, relation, low):
    condition = relation(a + h, b, evaluate=False)
    bounds = Bounds({"h": (low, low + 3), "w": (1, 3)})
    for x, y in itertools.product(range(low, low + 4), range(1, 4)):
        left, right = (side.subs({h: x, w: y}) for side in condition.args)
        assert bounds.of(b)[0] <= right <= bounds.of(b)[1]
        assert int(bool(relation(left, right))) in bounds.of(condition)
