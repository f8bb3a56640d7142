import shutil
from collections import Counter

import pytest

from raft_fast.cli import run_command
from raft_fast.data.reading import read_examples
from reference import tiny
from tests.data.published import LAYOUTS, write
from tests.launching import flags


def prepare(dataset, source, output, *switches, **settings):
    status = run_command(
        "prepare", [*flags({"dataset": dataset, "source": source, "output": output} | settings), *switches]
    )
    return None if status else {path.stem: read_examples(path) for path in output.glob("*.jsonl")}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_layout_becomes_rows(name, tmp_path):
    """A list of answers is the publisher's training and test split; a set, a data set without one."""
    dataset, file, files, answers = LAYOUTS[name]
    splits = prepare(dataset, write(tmp_path / "set", files) / file, tmp_path / "out", examples=1)
    rows = splits["train"] + splits["test"]
    assert type(answers)(row.answer for row in rows) == answers
    assert {len(row.images) for row in rows} == {int(None in files.values())}
    assert all(row.answer in row.choices for row in rows if name != "cvqa")


def test_sets_from_the_hub(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    labels = {
        name: datasets.ClassLabel(names=names) for name, names in (("family", ["A", "B"]), ("variant", ["A_1", "B_2"]))
    }
    planes = datasets.Features({"photo": datasets.Image(), **labels})
    for index, split in enumerate(("train", "validation", "test")):
        photo = {"bytes": tiny.save_image(tmp_path / "a.png", 8, 8, index).read_bytes()}
        choices = {"label": ["A", "B"], "text": ["shelf", "river"]}
        sets = {
            "fgvc-aircraft": ({"photo": photo, "family": 0, "variant": index // 2}, planes),
            "commonsenseqa": (
                {"id": split, "question": split, "choices": choices, "answerKey": ["A", "B", ""][index]},
                None,
            ),
            "imdb": ({"text": f"A {split} film.", "label": index // 2}, None),
        }
        for name, (row, features) in sets.items():
            datasets.Dataset.from_list([row], features).to_parquet(
                tmp_path / name / f"data/{split}-00000-of-00001.parquet"
            )
    expected = {"fgvc-aircraft": ["A 1", "B 2"], "commonsenseqa": ["shelf", "river"], "imdb": ["negative", "positive"]}
    for name, answers in expected.items():
        splits = prepare(name, tmp_path / name, tmp_path / f"{name}-out")
        assert [row.answer for row in splits["train"] + splits["test"]] == answers
        assert len(splits["test"][0].images) == (name == "fgvc-aircraft")


@pytest.mark.parametrize("published_test", [True, False])
def test_splits_are_seeded_nested_and_share_no_image(tmp_path, published_test):
    """Every image of the class `c` stands a second time, under another name."""
    folder = "train/" * published_test
    root = write(tmp_path / "set", {f"{folder}{kind}/{index}.png": None for kind in "abc" for index in range(12)})
    for index in range(12 - 7 * published_test):
        copy = root / ("test/c" if published_test else "c") / f"copy-{index}.png"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / f"{folder}c/{index}.png", copy)

    def ids(shots, seed):
        splits = prepare("image-folder", root, tmp_path / "out", "--overwrite", shots=shots, seed=seed, validation=2)
        assert Counter(row.answer for row in splits["train"]) == dict.fromkeys("abc", shots)
        images = [{row.images for row in rows} for rows in splits.values()]
        assert len(images) == 3 and sum(map(len, images)) == len(set.union(*images))
        return {row.id for row in splits["train"]}

    assert ids(1, seed=0) < ids(4, seed=0) == ids(4, seed=0) != ids(4, seed=1)


@pytest.mark.parametrize("saved", ["utf-16", "semicolons and a title"])
def test_a_table_saved_by_a_spreadsheet_gives_the_same_rows(tmp_path, saved):
    clean = 'review,sentiment\n"Dull;\nlong.",negative\nCafé,positive\n'
    other = 'Films\r\n\r\n Review ;SENTIMENT;\r\n"Dull;\r\nlong.";Negative;\r\n;;\r\nCafé;positive;\r\n'
    (tmp_path / "a.csv").write_text(clean)
    (tmp_path / "b.csv").write_bytes(clean.encode("utf-16") if saved == "utf-16" else other.encode("utf-8-sig"))
    for name in "ab":
        assert prepare("imdb", tmp_path / f"{name}.csv", tmp_path / name, examples=1)
    assert all(path.read_text() == (tmp_path / "b" / path.name).read_text() for path in (tmp_path / "a").iterdir())


def test_bad_rows_are_named_and_skipped_only_on_request(tmp_path, capsys):
    (source := tmp_path / "i.csv").write_text("review,sentiment\nA.,negative\nB.,\nC.,meh\nD.,positive\n")
    assert prepare("imdb", source, tmp_path / "out", examples=1) is None
    error = capsys.readouterr().err
    assert "i.csv:3: 'label' is missing" in error and "i.csv:4: the answer 'meh' is neither" in error
    assert len(prepare("imdb", source, tmp_path / "out", "--skip-bad-rows", examples=1)["test"]) == 1
    assert "left out 2 of the 4 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        ("cub", {}, "found no train_test_split.txt"),
        ("image-folder", {}, "no rows are left for testing"),
        ("image-folder", {"shots": 2}, "too few training rows for 1 classes, such as 'b'"),
        ("image-folder", {"examples": 9}, "--examples 9: only 3 rows"),
    ],
)
def test_a_split_that_cannot_be_made(tmp_path, capsys, dataset, settings, message):
    root = write(tmp_path / "set", dict.fromkeys(["a/1.png", "a/2.png", "b/3.png"]))
    assert prepare(dataset, root, tmp_path / "out", **settings) is None
    assert message in capsys.readouterr().err


def test_overwrite_replaces_only_what_prepare_wrote(tmp_path, capsys):
    (source := tmp_path / "i.csv").write_text("review,sentiment\nA.,negative\nB.,positive\nC.,positive\n")
    output = tmp_path / "out"
    assert len(prepare("imdb", source, output, examples=1, validation=1)) == 3
    assert len(prepare("imdb", source, output, "--overwrite", examples=2)) == 2
    (output / "validation.jsonl").write_text("mine")
    before = {path: path.read_bytes() for path in output.iterdir()}
    assert prepare("imdb", source, output, "--overwrite", examples=1) is None
    assert "validation.jsonl has changed since" in capsys.readouterr().err
    assert prepare("imdb", output / "train.jsonl", output, "--overwrite", examples=1) is None
    assert "would be written over" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in output.iterdir()}


@pytest.mark.parametrize("published_test", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_every_class_is_in_each_split_and_then_has_its_share(tmp_path, capsys, published_test, seed):
    sizes, folders = {"a": 30, "b": 3, "c": 3}, ["train/", "test/"] if published_test else [""]
    names = (f"{folder}{kind}/{n}.png" for folder in folders for kind, size in sizes.items() for n in range(size))
    root = write(tmp_path / "set", dict.fromkeys(names))
    splits = prepare("image-folder", root, tmp_path / "out", examples=8, validation=3, test=3, seed=seed)
    counts = {name: [sum(row.answer == kind for row in rows) for kind in sizes] for name, rows in splits.items()}
    assert counts == {"train": [6, 1, 1], "validation": [1, 1, 1], "test": [1, 1, 1]}
    assert "has no row of" not in capsys.readouterr().out
    assert prepare("image-folder", root, tmp_path / "out", "--overwrite", examples=3, test=2, seed=seed)
    assert "test.jsonl has no row of 1 class" in capsys.readouterr().out


def split(source, output, **settings):
    status = run_command("prepare", flags({"data": source, "output": output} | settings))
    return None if status else {path.stem: read_examples(path) for path in output.glob("*.jsonl")}


def test_any_file_is_split_with_its_traces(tmp_path):
    lines = [f"Text {n};class {n % 5};Right {line}.;Wrong {line}.\n" for n in range(30) for line in range(2)]
    (source := tmp_path / "mine.csv").write_text("Frage;answer;chosen;rejected\n" + "".join(lines))
    splits = split(source, tmp_path / "out", validation=10, test=20, columns="question=Frage")
    assert {name: len(rows) for name, rows in splits.items()} == {"train": 30, "validation": 10, "test": 20}
    assert sum(len({row.question for row in rows}) for rows in splits.values()) == 30
    assert all(len({row.answer for row in rows}) == 5 for rows in splits.values())
    written = [f"{r.question};{r.answer};{r.positives[0]};{r.negatives[0]}\n" for rows in splits.values() for r in rows]
    assert sorted(written) == sorted(lines)


def test_shots_are_drawn_from_the_rows_that_are_not_held_out(tmp_path):
    root = write(tmp_path / "set", {f"{kind}/{index}.png": None for kind in "ab" for index in range(8)})
    sizes = {"test": {"train": 4, "test": 6}, "validation": {"train": 4, "validation": 6, "test": 6}}
    for name, expected in sizes.items():
        splits = split(root, tmp_path / name, shots=2, **{name: 6})
        assert {name: len(rows) for name, rows in splits.items()} == expected
        assert len({row.images for rows in splits.values() for row in rows}) == sum(expected.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "say how many rows to hold out"),
        ({"test": 3}, "leaves none for training"),
        ({"test": 1, "dataset": "cub"}, "not both"),
    ],
)
def test_a_file_that_cannot_be_split(tmp_path, capsys, settings, message):
    (source := tmp_path / "a.csv").write_text("question,answer\nA?,1\nB?,2\nC?,3\n")
    assert split(source, tmp_path / "out", **settings) is None
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_reversed_file_gives_the_same_few_shot_splits(tmp_path):
    found = []
    for name, numbers in (("a", range(40)), ("b", range(39, -1, -1))):
        (source := tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"{n}?,{n}\n" for n in numbers))
        splits = split(source, tmp_path / name, examples=8, validation=4)
        found.append({name: {row.question for row in rows} for name, rows in splits.items()})
    assert found[0] == found[1] and len(found[0]["test"]) == 28


def test_a_files_own_splits_stay_apart_unless_one_is_named(tmp_path):
    rows = [
        {"question": f"{name} {n}?", "answer": n, "split": name} for name in ("train", "dev", "test") for n in range(6)
    ]
    data = tiny.write_rows(tmp_path, rows)

    def origins(source, output):
        assert run_command("prepare", flags({"data": source, "output": output, "test": 2, "validation": 1})) == 0
        return {path.stem: [row.question.split()[0] for row in read_examples(path)] for path in output.glob("*.jsonl")}

    assert origins(data, tmp_path / "own") == {"train": ["train"] * 6, "validation": ["dev"], "test": ["test"] * 2}
    assert origins(f"{data}:train", tmp_path / "named")["test"] == ["train"] * 2
