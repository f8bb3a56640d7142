"""An `IterableDataset` trains as a `Dataset` does."""

import pytest

from raft_fast import UserError
from raft_fast.trainer.reading import chunks_of
from reference import tiny
from tests.trainer.test_transformers_trainer import trainer_of

datasets = pytest.importorskip("datasets")

IN_ORDER = {"max_steps": 4, "train_sampling_strategy": "sequential", "gradient_accumulation_steps": 1}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("raft_fast.trainer.reading._CHUNK_ROWS", 2)


@pytest.mark.parametrize("unpaired", ["keep", "drop"])
def test_a_stream_has_the_same_class_names_and_the_same_pairs_in_each_pass(tiny_model, unpaired):
    tiny.save_image("a.jpg", 64, 64, 0)
    rows = []
    for n in range(5):
        negatives = [f"It is {m} doors." for m in range(n and 6)]
        rows.append({"image": "a.jpg", "label": n // 2, "positives": ["It is so."], "negatives": negatives})
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table = table.cast_column("label", datasets.ClassLabel(names=["cat", "dog", "eel"]))
    results = []
    for data in (table, table.to_iterable_dataset()):
        trainer = trainer_of(tiny_model("qwen2_5_vl"), data, {"unpaired": unpaired, "startup_check": False}, **IN_ORDER)
        trainer.train()
        assert trainer.data_collator.encoder.task.choices == ("cat", "dog", "eel")
        results.append([line["loss"] for line in trainer.state.log_history[:4]] + [trainer.evaluate()["eval_loss"]])
    assert results[1] == pytest.approx(results[0], rel=1e-6)


def test_a_later_row_does_not_get_the_system_prompt_of_the_first(tiny_model):
    rows = [{"question": f"Sum {n}?", "answer": "4", "system": "Be brief." if n < 2 else None} for n in range(4)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    trainer = trainer_of(tiny_model("llama"), stream, {"objective": "sft", "startup_check": False}, **IN_ORDER)
    assert [row.system for row in trainer.get_train_dataloader().dataset] == [row["system"] for row in rows]


def test_a_class_that_the_first_rows_lack_is_refused(tiny_model):
    labels = ["positive", "negative", "neutral", "positive"]
    table = datasets.Dataset.from_list([{"text": f"Film {n}.", "label": label} for n, label in enumerate(labels)])
    trainer = trainer_of(tiny_model("llama"), table.to_iterable_dataset(), {"objective": "sft"}, **IN_ORDER)
    with pytest.raises(UserError, match=r"train_dataset after row 2.*'neutral'"):
        trainer.train()


def test_a_stream_that_mixes_training_and_test_rows_is_refused():
    rows = [{"question": f"Sum {n}?", "answer": "4", "split": "train" if n < 5 else "test"} for n in range(6)]
    assert list(chunks_of(rows[:5])) == [rows[:2], rows[2:5]]
    with pytest.raises(UserError, match=r"mixes rows of the splits \['test', 'train'\]"):
        list(chunks_of(rows))
