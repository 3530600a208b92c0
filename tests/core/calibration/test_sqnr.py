"""Nothing loud hides the rest of an output."""

import numpy as np
import pytest

from qonnx_core.calibration.sqnr import compare

SIGNS = np.resize(np.float32([1, -1]), (32, 100))


def error_of(actual, expected):
    return compare([{"y": np.asarray(actual)}], [{"y": np.asarray(expected)}])["y"]


def test_neither_a_mask_nor_a_mean_nor_nan_flatters_an_output():
    assert error_of(1.1 * SIGNS, SIGNS).score == pytest.approx(20, abs=0.01)
    for mask in (-1e4, -1e9, -np.inf):
        actual, expected = (np.insert(y, 0, mask, axis=1) for y in (1.1 * SIGNS, SIGNS))
        assert error_of(actual, expected).score == pytest.approx(20, abs=0.01)
    offset = error_of(1013 + 0 * SIGNS, 1013 + SIGNS)
    assert (round(offset.sqnr), round(offset.score)) == (60, 5)
    assert error_of(np.where(np.eye(32, 100), np.nan, SIGNS), SIGNS).score == -np.inf


@pytest.mark.parametrize("axis", [1, 2])
def test_boxes_do_not_hide_scores(axis):
    boxes, scores = 300 * SIGNS.reshape(32, 4, 25), 0.5 * SIGNS.reshape(32, 4, 25)
    actual, expected = (np.concatenate([boxes, y], axis) for y in (1.5 * scores, scores))
    assert error_of(actual, expected).sqnr == pytest.approx(6.02, abs=0.01)


def test_a_loud_sample_does_not_hide_the_others():
    expected = SIGNS * np.float32([1e4, *[1] * 31])[:, None]
    assert error_of(expected + 0.5, expected).sqnr == pytest.approx(6.16, abs=0.01)


def test_one_ruined_sample_is_counted_and_many_ruin_the_output():
    one, many = (1.01 * SIGNS * (np.arange(32) >= count)[:, None] for count in (1, 8))
    assert (round(error_of(one, SIGNS).sqnr), error_of(one, SIGNS).outliers) == (40, 1)
    assert error_of(many, SIGNS).is_ruined


def test_silence_is_judged_on_the_scale_of_the_quiet_samples():
    expected = SIGNS * np.float32([0, 1e-6, *[1] * 30])[:, None]
    assert error_of(expected + 0.01, expected).sqnr == pytest.approx(40, abs=0.01)


def test_labels_are_judged_by_agreement():
    labels = np.arange(100)
    assert error_of(labels.clip(max=69), labels).agreement == 0.7
    assert error_of(labels.clip(max=69), labels).is_ruined
    assert not error_of(labels.clip(max=98), labels).is_ruined


def test_noisy_scores_ruin_a_classifier_only_if_its_classes_change():
    noise = 0.25 * np.random.default_rng(0).standard_normal(SIGNS.shape, np.float32)
    sure, unsure = (SIGNS + lead * np.eye(32, 100, dtype=np.float32) for lead in (4, 0.01))
    assert error_of(sure + noise, sure).score < 15
    assert not error_of(sure + noise, sure).is_ruined
    assert error_of(unsure + noise, unsure).is_ruined


def test_the_blank_margin_of_a_mask_is_no_part_of_its_own():
    mask = np.full((4, 1, 32, 32), 1e-4, np.float32)
    mask[:, :, 8:24] = 0.9
    noisy = mask + np.where(mask < 0.5, 1e-3, 0).astype(np.float32)
    assert compare([{"y": noisy}], [{"y": mask}])["y"].score > 50
