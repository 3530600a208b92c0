"""The helpers that judge other tests can fail."""

import pytest
import torch

from helpers import Lambda, assert_mostly_same_codes, export, rounded


@pytest.mark.parametrize("step", [1 / 255, 1 / 15])
def test_one_output_may_move_by_one_step_only(step):
    def moved(count, steps):
        shift = steps * step * (torch.arange(1000) < count)
        return Lambda(lambda _, x: rounded(x, step, 0, round(1 / step)) + shift)

    proto = export(moved(0, 0), x := torch.rand(2, 1000)).model
    assert_mostly_same_codes(proto, moved(1, 1), x)
    for count, steps in ((1, 3), (100, 1)):
        with pytest.raises(AssertionError):
            assert_mostly_same_codes(proto, moved(count, steps), x)
