"""A file whose columns are not recognised is refused with flags that read it."""

import json
import re
import shlex

import pytest

from raft_fast.config import DataConfig
from raft_fast.data.reading import read_examples, read_without_answers
from raft_fast.errors import UserError
from tests.data.test_formats import save_workbook

TEXTS = ["The box came late, by two days.", "My code fails.", "I was charged twice.", "It is late again."]
LABELS = ["delay", "access", "billing", "delay"]
PAIRS = list(zip(TEXTS, LABELS, strict=True))


def table(line, header=""):
    return header + "".join(line.format(text, label, number) + "\n" for number, (text, label) in enumerate(PAIRS))


FILES = {
    "label first.csv": table('{1},"{0}"'),
    "with a title column.csv": table('"{1}","News {2}","{0}"'),
    "with an index.csv": table("{2};{0};{1}"),
    "bare.tsv": table("{0}\t{1}"),
    "other names.csv": table("{2};{0};{1}", "Nr;Die Nachricht;Art (grob)\n"),
    "under a title.csv": table("{0};{1}", "Tickets;\n\nNachricht;Art\n"),
    "one known name.csv": table('"{0}",{1}', "text,team\n"),
    "by pandas.csv": table('{2},"{0}",{1}', ",0,1\n"),
    "keys.jsonl": table('{{"n": {2}, "utterance": "{0}", "team": "{1}"}}'),
    "arrays.jsonl": table('["{1}", "{0}"]'),
    "arrays.json": json.dumps(PAIRS),
    "wrapped arrays.json": json.dumps({"columns": ["a", "b"], "data": PAIRS}),
}


def advice(reader, *arguments, **settings):
    """Returns the pairs of each --columns in the refusal."""
    with pytest.raises(UserError) as error:
        reader(*arguments, **settings)
    return [shlex.split(pairs) for pairs in re.findall(r"--columns ([^;]+)", str(error.value))]


@pytest.mark.parametrize("name", FILES)
def test_the_advice_reads_every_row(read, name):
    columns = advice(read, FILES[name], name)[0]
    rows = read(FILES[name], name, columns=columns)
    assert [row.answer for row in rows] == LABELS
    assert all(text in row.question for text, row in zip(TEXTS, rows, strict=True))
    assert all(set(row.classes) == set(LABELS) for row in rows)


@pytest.mark.parametrize("header", [[], [["Nachricht", "Art"]]])
def test_the_advice_reads_a_workbook(tmp_path, header):
    path = save_workbook(tmp_path / "a.xlsx", Tickets=header + PAIRS)
    columns = advice(read_examples, path)[0]
    assert [row.answer for row in read_examples(path, DataConfig(columns=columns))] == LABELS


def test_a_first_row_that_may_be_a_header_gets_flags_for_both_cases(read):
    content = "Frage;Antwort\nWas?;Das ist es.\n"
    with_header, without = (read(content, "a.csv", columns=columns) for columns in advice(read, content, "a.csv"))
    assert [(row.question, row.answer) for row in with_header] == [("Was?", "Das ist es.")]
    assert [row.question for row in without] == ["Frage", "Was?"]


def test_a_label_that_is_a_known_name_makes_no_header(read):
    content = "Great,positive\nDull,negative\nFine,positive\n"
    [columns] = advice(read, content, "a.csv")
    assert len(read(content, "a.csv", columns=columns)) == 3


def test_the_advice_finds_images_and_keeps_what_was_given(read):
    content = "id,photo,species\n1,pics/a.png,owl\n1,pics/b.png,owl\n1,pics/a.png,jay\n"
    [columns] = advice(read, content.replace("id,", "Nr,"), "a.csv", columns=["id=", "label=species"])
    assert columns == ["id=", "label=species", "images=photo"]
    assert [len(row.images) for row in read(content, "a.csv", columns=columns)] == [1, 1, 1]


def test_the_advice_reads_bare_lines_without_answers(tmp_path):
    (tmp_path / "new.txt").write_text("\n".join(TEXTS))
    columns = advice(read_without_answers, tmp_path / "new.txt", DataConfig())[-1]
    assert [row.question for row in read_without_answers(tmp_path / "new.txt", DataConfig(columns=columns))] == TEXTS


def test_a_position_reaches_a_named_column_and_one_too_high_is_refused(read):
    [row] = read("id,Frage,Antwort\n7,Was?,Das.\n", "a.csv", columns=["question=2", "answer=3"])
    assert (row.id, row.question, row.answer) == ("7", "Was?", "Das.")
    assert advice(read, FILES["bare.tsv"], "a.tsv", columns=["text=1", "label=3"]) == [["text=1", "label=2"]]
