"""A classifier's metrics, against their textbook forms."""

import numpy as np
import pytest

from raft_fast.evaluation.metrics import describe, summarise

N_CLASSES = 6


@pytest.mark.parametrize("seed", range(10))
def test_macro_f1_is_the_mean_over_a_confusion_matrix(seed):
    """The last class is predicted but has no rows, and the last column is for replies that name no class."""
    rng = np.random.default_rng(seed)
    actual = rng.integers(N_CLASSES - 1, size=60)
    predicted = np.where(rng.random(60) < 0.5, actual, rng.integers(N_CLASSES + 1, size=60))
    matrix = np.zeros((N_CLASSES, N_CLASSES + 1))
    np.add.at(matrix, (actual, predicted), 1)
    scores = []
    for index in range(N_CLASSES):
        if matrix[index, index]:
            precision = matrix[index, index] / matrix[:, index].sum()
            recall = matrix[index, index] / matrix[index].sum()
            scores.append(2 * precision * recall / (precision + recall))
        elif matrix[index].any() or matrix[:, index].any():
            scores.append(0)

    names = [*"abcdef", None]
    pairs = zip(actual.tolist(), predicted.tolist(), strict=True)
    lines = [{"class": names[a], "predicted_class": names[b], "correct": a == b} for a, b in pairs]
    assert summarise(lines, 1.0)["macro_f1"] == pytest.approx(np.mean(scores))


@pytest.mark.parametrize("seed", range(10))
def test_the_calibration_error_and_the_coverage_are_those_of_a_histogram(seed):
    rng = np.random.default_rng(seed)
    confidence = np.append(rng.beta(2, 1, 80), [0, 1])
    correct = rng.random(82) < confidence**2
    pairs = zip(confidence.tolist(), correct.tolist(), strict=True)
    metrics = summarise([{"confidence": value, "correct": mark} for value, mark in pairs], 1.0)

    counts, right, claimed = (
        np.histogram(confidence, 10, (0, 1), weights=w)[0] for w in (None, 1.0 * correct, confidence)
    )
    filled = counts > 0
    gaps = np.abs(right[filled] / counts[filled] - claimed[filled] / counts[filled])
    assert metrics["calibration_error"] == pytest.approx(np.average(gaps, weights=counts[filled]))
    assert len(metrics["by_confidence"]) == 12
    for point in metrics["by_confidence"]:
        answered = confidence >= point["min_confidence"]
        assert (point["coverage"], point["accuracy"]) == pytest.approx((answered.mean(), correct[answered].mean()))


def test_each_way_to_answer_has_its_own_metrics():
    ranked = [{"decode": "ranked", "correct": False, "in_top": index < 3, "confidence": None} for index in range(4)]
    free = [{"decode": "free", "correct": False, "outside_classes": index < 1} for index in range(4)]
    names = "decode", "top5_accuracy", "outside_classes", "calibration_error", "by_confidence", "macro_f1"

    def found(lines):
        return [summarise(lines, 1.0)[name] for name in names]

    assert found(ranked) == ["ranked", 0.75, None, None, None, None]
    assert found(free) == ["free", None, 0.25, None, None, None]
    assert found(ranked + free)[:3] == ["mixed", 0.75, 0.25]
    assert found([{"correct": True}])[0] == "free"
    assert found([{"id": "only scored"}])[0] is None
    assert describe(summarise(ranked, 1.0)).endswith("ranked answers, top-5 accuracy 75.0%")
