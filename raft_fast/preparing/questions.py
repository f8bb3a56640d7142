"""The question-answering and sentiment sets of Tables 1 and 4."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from raft_fast.data.text import read_text
from raft_fast.preparing.hub import hub_splits, is_hub_set
from raft_fast.preparing.rows import Row, csv_records, find, json_lines, reading

_SENTIMENTS = "negative", "positive"


def _file(source: str, pattern: str) -> Path:
    return Path(source) if Path(source).is_file() else find(Path(source), pattern)[0]


def _image_finder(folder: Path, likeliest: str) -> Callable[[str], Path]:
    """These sets name an image without saying which of the unpacked folders holds it."""
    folders = [folder / likeliest, folder, *sorted(path for path in folder.glob("*") if path.is_dir())]
    return lambda name: next((each / name for each in folders if (each / name).is_file()), folders[0] / name)


def _cvqa(source: str) -> Iterator[Row]:
    """The counterfactual questions of C-VQA-Real."""
    path = _file(source, "C-VQA-Real_questions.csv")
    image = _image_finder(path.parent, "C-VQA-Real_images")
    for index, (where, record) in enumerate(csv_records(path, ["img_path", "new query", "new answer"])):
        yield Row(f"cvqa-{index}", record["new query"], record["new answer"], where, image=image(record["img_path"]))


def _omnimedvqa(source: str) -> Iterator[Row]:
    """The open-access part; the rest comes without its images."""
    for path in find(Path(source), "QA_information/Open-access/*.json"):
        with reading(path):
            records = list(json.loads(read_text(path)))
        for index, record in enumerate(records):
            with reading(where := f"{path}, item {index + 1}"):
                options = (record.get(f"option_{letter}") for letter in "ABCD")
                choices = tuple(str(option).strip() for option in options if option not in (None, ""))
                image, answer = path.parents[2] / record["image_path"], str(record["gt_answer"]).strip()
                yield Row(f"{path.stem}-{index}", record["question"], answer, where, False, choices, image)


def _pmc_vqa(source: str) -> Iterator[Row]:
    """Version 1 or 2. In a folder, version 1's cleaned test file."""
    path = _file(source, "test_clean.csv")
    image = _image_finder(path.parent, "images")
    columns = ["figure_path", "question", "answer", *(f"choice {letter}" for letter in "abcd")]
    for index, (where, record) in enumerate(csv_records(path, columns)):
        options = {x: re.sub(rf"^{x}\s*:\s*", "", record[f"choice {x.lower()}"]) for x in "ABCD"}
        answer = options.get(record.get("answer_label") or record["answer"], record["answer"])
        choices = tuple(filter(None, options.values()))
        yield Row(
            f"{path.stem}-{index}", record["question"], answer, where, False, choices, image(record["figure_path"])
        )


def _commonsense_qa(source: str) -> Iterator[Row]:
    """The development split is the test set, since the real one has no answers."""
    if is_hub_set(source):
        for name, split, is_test in hub_splits(source, ("validation",)):
            for index, record in enumerate(split):
                with reading(where := f"{source}, {name} row {index}"):
                    options = dict(zip(record["choices"]["label"], record["choices"]["text"], strict=True))
                    answer = options[record["answerKey"]]
                    yield Row(record["id"], record["question"], answer, where, is_test, tuple(options.values()))
        return
    for name in ("train", "dev"):
        for where, record in json_lines(find(Path(source), f"{name}_rand_split.jsonl")[0]):
            with reading(where):
                options = {choice["label"]: choice["text"] for choice in record["question"]["choices"]}
                question, answer = record["question"]["stem"], options[record["answerKey"]]
                yield Row(record["id"], question, answer, where, name == "dev", tuple(options.values()))


def _review(name: str, text: str, sentiment: str, where: str, is_test: bool) -> Row:
    review = text.replace("<br />", "\n").strip()
    return Row(
        name, review and f"{review}\n\nIs this review negative or positive?", sentiment, where, is_test, _SENTIMENTS
    )


def _imdb(source: str) -> Iterator[Row]:
    if is_hub_set(source):
        for name, split, is_test in hub_splits(source):
            for index, record in enumerate(split):
                with reading(where := f"{source}, {name} row {index}"):
                    sentiment = dict(enumerate(_SENTIMENTS)).get(record["label"], "")
                    yield _review(f"{name}-{index}", record["text"], sentiment, where, is_test)
    elif Path(source).is_file():
        for index, (where, record) in enumerate(csv_records(Path(source), ["review", "sentiment"])):
            yield _review(f"review-{index}", record["review"], record["sentiment"].lower(), where, False)
    else:
        for name, sentiment in ((name, sentiment) for name in ("train", "test") for sentiment in _SENTIMENTS):
            for path in find(Path(source), f"{name}/{sentiment[:3]}/*.txt"):
                yield _review(f"{name}-{sentiment}-{path.stem}", read_text(path), sentiment, str(path), name == "test")


READERS = {
    "cvqa": _cvqa,
    "omnimedvqa": _omnimedvqa,
    "pmc-vqa": _pmc_vqa,
    "commonsenseqa": _commonsense_qa,
    "imdb": _imdb,
}
