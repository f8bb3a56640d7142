import pytest

from raft_fast.batch.example import Example
from raft_fast.data.classes import class_labels


def rows(answers, choices=lambda n: (), question="{}?"):
    return [Example(str(n), question.format(n), answer, choices(n)) for n, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (rows(["B", "red", "Tan"], lambda n: ("red", "tan")), ["tan", "red", "tan"]),
        (rows("AABB", lambda n: (f"red {n}", f"tan {n}")), None),
        (rows("xyz", question="Which bird?"), list("xyz")),
        (rows("xyxy"), list("xyxy")),
        (rows("xyxz"), None),
    ],
)
def test_answers_are_classes_only_in_a_classification_task(made, expected):
    assert class_labels(made) == expected
