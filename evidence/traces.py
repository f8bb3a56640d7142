"""Joins the model-written traces in written_traces/ with the published rows that they are about."""

import csv
from pathlib import Path

import tyro

from evidence.summaries import Record, read_lines
from raft_fast.store.files import write_json_lines

FRUIT_QUESTION = "Which variety of fruit is this?"
_FOLDER = Path(__file__).with_name("written_traces")


def messages(path: Path) -> list[Record]:
    """Returns the rows of one of BANKING77's CSV files."""
    with path.open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"].strip(), "label": row["category"]} for row in csv.DictReader(file)]


def photo(path: Path) -> Record:
    """Returns the row of a photo that stands in its class's folder."""
    return {"images": [str(path.resolve())], "question": FRUIT_QUESTION, "answer": path.parent.name}


def banking77_rows(source: Path) -> list[Record]:
    """Returns five rounds of one row for each intent, with their traces. `source` holds train.csv."""
    published = messages(source / "train.csv")
    rows = []
    for traces in read_lines(_FOLDER / "banking77.jsonl"):
        number = traces.pop("row")
        rows.append(published[number - 1] | traces)
    return rows


def grocery_rows(source: Path) -> list[Record]:
    """Returns four photos of each fruit, with their traces. `source` holds train/CLASS/."""
    rows = []
    for traces in read_lines(_FOLDER / "grocery.jsonl"):
        path = source / traces.pop("file")
        rows.append(photo(path) | traces)
    return rows


def main(source: Path, output: Path, /, shots: int = 5) -> None:
    """Write BANKING77's or the fruit photos' training rows with their model-written traces.

    Args:
        source: BANKING77's folder, with train.csv; or the photos', with train/CLASS/.
        output: A new JSON Lines file.
        shots: BANKING77's rows for each intent, up to 5.
    """
    if output.exists():
        raise SystemExit(f"error: {output} exists already")
    if (source / "train.csv").is_file():
        write_json_lines(output, banking77_rows(source)[: 77 * shots])
    elif (source / "train").is_dir():
        write_json_lines(output, grocery_rows(source))
    else:
        raise SystemExit(f"error: {source} has neither train.csv nor train/")


if __name__ == "__main__":
    tyro.cli(main, prog="python -m evidence.traces")
