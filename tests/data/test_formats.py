"""Tables, Parquet, Hub sets and folders of images."""

import base64
import bz2
import gzip
import json
import lzma
import re
import shutil
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import pytest

from raft_fast.batch.example import Example
from raft_fast.config import DataConfig, TrainConfig
from raft_fast.data.reading import TEST, VALIDATION, Part, read_data_set, read_examples, read_without_answers
from raft_fast.errors import UserError
from raft_fast.store.recipes import portable_settings
from tests.data.published import LAYOUTS, write, write_examples

TABLE = 'question,answer,choices\n"Café; ""où""\nest?",NA,"[""NA"", ""EU""]"\nAgent?,007,\nNone?,None,\nZero?,0,\n'
ROWS = [
    Example("row-1", 'Café; "où"\nest?', "NA", ("NA", "EU")),
    Example("row-2", "Agent?", "007"),
    Example("row-3", "None?", "None"),
    Example("row-4", "Zero?", "0"),
]


def separated_by(delimiter):
    return TABLE.replace(",", delimiter).replace(f'""{delimiter} ""', '"", ""')


SAVED = {
    "clean": TABLE,
    **{encoding: TABLE.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "blank lines": TABLE.replace("Agent", "\n  \n,,\nAgent") + "\n\n",
    "semicolons": separated_by(";"),
    "tabs": separated_by("\t"),
    "spaces": separated_by(", "),
    "a title": "My question, and its answer\n\n" + TABLE,
    "a line for Excel": "sep=;\n" + separated_by(";"),
    "other names": TABLE.replace("question,answer,choices", " QUESTION ,Answer,Choices,"),
    "a list by pandas": TABLE.replace('""NA"", ""EU""', "'NA', 'EU'"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_an_ordinary_table_reads_as_a_clean_one(read, caplog, saved):
    assert [replace(row, source="") for row in read(SAVED[saved], "a.CSV")] == ROWS
    assert ("Windows-1252: " in caplog.text) == (saved == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text", ["é", "Wie groß ist Köln?", "¿Dónde está el niño?", "Blåbær på øya", "“Five”: £5 or €6?", "25°C ± ½ µm ÷ 2"]
)
def test_a_short_western_file_is_read_rightly(read, text, encoding):
    assert read(f"question,answer\n{text},x\n".encode(encoding), "a.csv")[0].question == text
    assert read(f'{{"question": "{text}", "answer": "x"}}'.encode(encoding))[0].question == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["Łódź", "çğışöü", "ÀÉÎÕÜ", "éèêëàâ" * 50, "∑∫√≤≥→∞", "黄莺"])
def test_unicode_that_looks_unusual_is_never_taken_for_windows_1252(read, text, encoding):
    rows = read(("question,answer\n" + f"{text},{text}\n" * 50).encode(encoding), "a.csv")
    assert {row.answer for row in rows} == {text}


@pytest.mark.parametrize(("text", "encoding"), [("Łódź", "cp1250"), ("иволга", "windows-1251"), ("黄莺", "gbk")])
def test_any_encoding_is_read_by_its_name(read, caplog, text, encoding):
    assert read(f"question,answer\nWhich?,{text}\n".encode(encoding), "a.csv", encoding=encoding)[0].answer == text
    assert read(f'[{{"question": "?", "answer": "{text}"}}]'.encode(encoding), encoding=encoding)[0].answer == text
    assert not caplog.text


def test_a_guess_at_windows_1252_is_quoted_with_the_flag_that_corrects_it(read, caplog):
    read("question,answer\nWhich city?,Łódź\n".encode("cp1250"), "a.csv")
    assert "ódŸ" in caplog.text and "--encoding" in caplog.text


def test_a_named_encoding_skips_a_byte_order_mark_and_names_a_row_that_is_not_in_it(read):
    assert read("id,question,answer\n7,Où?,x".encode("utf-8-sig"), "a.csv", encoding="utf-8")[0].id == "7"
    with pytest.raises(UserError, match=r"csv:2: .*save the file as"):
        read("question,answer\n这是什么鸟?,黄莺".encode("gbk"), "a.csv", encoding="utf-8")


def test_a_tables_bad_rows_are_named_by_their_first_line(read):
    causes = {
        "One, two?,3,,4": "5 cells under 3 columns",
        "Why?,,": "'answer' is missing",
        '"Hi" he said,a,': "not valid CSV",
        "question,answer,choices": "the header stands here again",
        "Which?,a,['a' ... 'z']": "not valid JSON",
    }
    with pytest.raises(UserError) as error:
        read(TABLE + "\n".join(causes), "a.csv")
    for number, (line, cause) in enumerate(zip(str(error.value).splitlines()[:-1], causes.values(), strict=True), 7):
        assert f"a.csv:{number}: " in line and cause in line


def test_parquet_values_become_the_text_that_they_show(read, tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    answers = pa.array([0.1, 3.0, float("nan"), 0], pa.float32())
    parquet.write_table(pa.table({"ID": range(4), "Question": list("abcd"), "answer": answers}), tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    with pytest.raises(UserError, match=r"a\.parquet, row 3: 'answer' is missing"):
        read(content, "a.parquet")
    rows = read(content, "a.parquet", skip_bad_rows=True)
    assert [(row.id, row.answer) for row in rows] == [("0", "0.1"), ("1", "3"), ("3", "0")]
    with pytest.raises(UserError, match="cannot be read as Parquet"):
        read(content[:-20], "a.parquet")


def test_a_hub_set_reads_as_its_parquet_files_do(read, tmp_path, monkeypatch):
    """The Hub is stood in for by the same files on disk, loaded by `datasets`."""
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=["01.Sea_gull", "Tern"])})
    for index, (split, name) in enumerate({"train": "a.png", "test": "b.png"}.items()):
        row = {"img": {"bytes": (tmp_path / "pics" / name).read_bytes()}, "kind": index}
        datasets.Dataset.from_list([row], features).to_parquet(tmp_path / f"set/data/{split}-00000-of-00001.parquet")
    load, asked = datasets.load_dataset, []
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *names: asked.append(names) or load(f"{tmp_path}/set", cache_dir=tmp_path / "c"),
    )
    for name, split, answer, width in (("", "train", "Sea gull", 40), ("/small:test", "test", "Tern", 20)):
        [row], [local] = read_examples(Path(f"someone/birds{name}")), read_examples(tmp_path / f"set:{split}")
        assert replace(row, source="") == replace(local, source="")
        assert (row.id, row.answer, row.images[0].width) == (f"{split}-1", answer, width)
        assert row.choices == ("Sea gull", "Tern")
    with pytest.raises(UserError, match="no such file"):
        read_examples(Path("someone/train.jsonl"))
    assert asked == [("someone/birds",), ("someone/birds", "small")]
    saved = portable_settings(TrainConfig(data="someone/birds:test", output="not/there"))
    assert (saved["data"], saved["output"]) == ("someone/birds:test", str(Path("not/there").resolve()))

    write_examples(tmp_path / "out" / "rows.jsonl", [row])
    shutil.rmtree(tmp_path / "cache")
    assert read_examples(tmp_path / "out" / "rows.jsonl")[0].images == row.images


@pytest.mark.parametrize("name", ["cub", "dogs", "cars", "aircraft", "pets", "folder", "folder in an archive"])
def test_a_folder_of_images_is_recognised_with_its_splits(tmp_path, name):
    _, _, files, answers = LAYOUTS[name]
    root = write(tmp_path, files)
    [training], [test] = read_examples(root), read_examples(root, splits=TEST)
    assert [training.answer, test.answer] == answers
    assert training.choices == test.choices == tuple(sorted(answers))
    assert training.images != test.images


@pytest.mark.parametrize("name", ["omnimedvqa", "pmc-vqa 1", "pmc-vqa 2", "imdb csv"])
def test_a_published_file_is_recognised_and_its_images_found(tmp_path, name):
    _, _, files, answers = LAYOUTS[name]
    rows = read_examples(write(tmp_path, files) / next(iter(files)))
    assert {row.answer for row in rows} == answers
    assert all(row.answer in row.choices and len(row.images) == (name != "imdb csv") for row in rows)


def test_which_split_is_read(tmp_path):
    names = [f"{split}/{kind}/1.png" for split in ("Train", "val", "test") for kind in ("train", "n02085620-Bus")]
    root = write(tmp_path / "set", dict.fromkeys(names))
    assert read_examples(root, splits=VALIDATION)[0].id.startswith("val/")
    assert read_examples(root, splits=TEST)[0].id.startswith("test/")
    assert read_examples(tmp_path / "set:val")[0].id.startswith("val/")
    assert [row.answer for row in read_examples(root / "val")] == ["Bus", "train"]
    with pytest.raises(UserError, match="has no split 'extra', only train, test, validation"):
        read_examples(tmp_path / "set:extra")


def test_linked_class_folders_are_read_and_a_picture_that_cannot_be_is_named(tmp_path):
    write(tmp_path, {"set/cat/1.png": None, "elsewhere/1.png": None})
    (tmp_path / "set" / "dog").symlink_to(tmp_path / "elsewhere")
    assert [row.answer for row in read_examples(tmp_path / "set")] == ["cat", "dog"]
    write(tmp_path, {"set/cat/2.SVG": "a drawing"})
    with pytest.raises(UserError, match=r"2\.SVG is not in a format"):
        read_examples(tmp_path / "set")


@pytest.mark.parametrize(("suffix", "packer"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_packed_file_reads_as_a_plain_one(read, suffix, packer):
    packed = packer.compress(TABLE.encode("utf-16"))
    assert [replace(row, source="") for row in read(packed, f"a.csv.{suffix}")] == ROWS
    for damaged in (packed[:-12], TABLE):
        with pytest.raises(UserError, match=rf"^[^\n]*a\.csv\.{suffix}: cannot be read: [^\n]*$"):
            read(damaged, f"a.csv.{suffix}")


def save_workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbooks_cells_become_the_text_that_they_show(tmp_path, caplog):
    answers = [12, 0.1 + 0.2, "007", True]
    rows = [["Quiz"], [], [None, "Question", "Answer"], *([None, "Why?", answer] for answer in answers)]
    examples = read_examples(save_workbook(tmp_path / "a.xlsx", About=[["Made in May"]], Quiz=rows))
    assert [row.answer for row in examples] == ["12", "0.3", "007", "true"]
    assert (examples[0].id, examples[0].source) == ("row-1", f"{tmp_path}/a.xlsx:Quiz, row 4")
    assert "not read: About" in caplog.text


def read_rows(path):
    return read_data_set([Part(path)], DataConfig())[0]


def workbook(path, rows, *merged):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_merged_cell_fills_each_of_its_rows(tmp_path):
    rows = [["Quiz"], ["context", "question", "answer"], ["Rain.", "Why?", "So."], [None, "How?", "Thus."]]
    rows += [[], [None, "Who?", "We."]]
    examples = read_examples(workbook(tmp_path / "a.xlsx", rows, "A1:C1", "A3:A5"))
    assert [row.question for row in examples] == ["Rain.\n\nWhy?", "Rain.\n\nHow?", "Who?"]


def test_an_error_or_a_formula_without_a_value_makes_a_bad_row_where_it_would_be_read(tmp_path):
    rows = [
        ["context", "question", "answer", "positives", "remark"],
        ["#N/A", "Why?", "So."],
        [None, "How?", "So."],
        [None, "Who?", "So.", "=A1"],
        [None, "When?", "So.", None, "#REF!"],
        [None, "=A1", "=A1"],
    ]
    reading = read_rows(workbook(tmp_path / "a.xlsx", rows, "A2:A3"))
    assert [row.question for row in reading.good] == ["When?"]
    assert [(row.source[-5:], row.cause.partition(";")[0]) for row in reading.bad] == [
        ("row 2", "'context' holds the error #N/A"),
        ("row 3", "'context' holds the error #N/A"),
        ("row 4", "'positives' holds a formula with no saved value"),
        ("row 6", "'question' holds a formula with no saved value"),
    ]


@pytest.mark.parametrize(
    ("saved", "answers"), [(b'"><f>1+1</f><v>2</v>', ["2"]), (b'"><f>1+1</f><v>0</v>', []), (b'"><f>1+1</f>', [])]
)
def test_a_formula_gives_its_saved_value_but_not_the_zero_that_stands_for_none(tmp_path, saved, answers):
    with ZipFile(workbook(tmp_path / "a.xlsx", [["question", "answer"], ["Sum?", "=1+1"]])) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with ZipFile(tmp_path / "b.xlsx", "w") as target:
        for name, content in members.items():
            target.writestr(name, re.sub(rb'"><f>1\+1</f><v ?(/>|></v>)', saved, content))
    assert [row.answer for row in read_rows(tmp_path / "b.xlsx").good] == answers


def test_an_open_document_has_merged_cells_and_errors_too(tmp_path):
    def cell(text, more=""):
        return f'<table:table-cell office:value-type="string" {more}><text:p>{text}</text:p></table:table-cell>'

    rows = [
        cell("context") + cell("question") + cell("answer"),
        cell("Rain.", 'table:number-rows-spanned="2"') + cell("Why?") + cell("So."),
        "<table:covered-table-cell/>" + cell("How?") + cell("So."),
        cell("#N/A", 'office:string-value="" calcext:value-type="error"') + cell("Who?") + cell("We."),
    ]
    spaces = " ".join(f'xmlns:{name}="urn:{name}"' for name in ("office", "table", "text", "calcext"))
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        content = f'<office:document-content {spaces}><table:table table:name="Quiz">{table}</table:table>'
        archive.writestr("content.xml", f"{content}</office:document-content>")
    reading = read_rows(tmp_path / "a.ods")
    assert [row.question for row in reading.good] == ["Rain.\n\nWhy?", "Rain.\n\nHow?"]
    assert [row.cause for row in reading.bad] == ["'context' holds the error #N/A"]


def test_of_several_sheets_one_is_named(read, tmp_path):
    save_workbook(tmp_path / "a.xlsx", **{name: [["question", "answer"], ["?", name]] for name in ("Week 1", "Week 2")})
    with pytest.raises(UserError, match="only Week 1, Week 2; name one as"):
        read_examples(tmp_path / "a.xlsx")
    assert read_examples(tmp_path / "a.xlsx:Week 2")[0].answer == "Week 2"
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        read(TABLE, "b.xlsx")


def test_a_saved_dataset_is_read_with_its_splits_and_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"question": ["?", "!"], "choices": [["B", "A"], ["x", "y"]], "answer": [0, 1]})
    lettered = rows.cast_column("answer", datasets.ClassLabel(names=["A", "B"]))
    datasets.DatasetDict(train=rows, test=lettered).save_to_disk(tmp_path / "set")
    for name in ("set", "set:test", "set/train"):
        assert [row.answer for row in read_examples(tmp_path / name)] == ["B", "y"]
    next((tmp_path / "set" / "test").glob("*.arrow")).write_bytes(b"cut")
    with pytest.raises(UserError, match="cannot be read as a `save_to_disk` folder"):
        read_examples(tmp_path / "set")


@pytest.mark.parametrize("title", ["", "Quiz, week 1\n\n"])
def test_a_table_of_choices_needs_no_header(read, title):
    rows = read(title + '"Which is\na word?",text,label,3,4,B\nWhich group?,B,None,A,O,A\n', "a.csv")
    assert [(row.question, row.answer) for row in rows] == [("Which is\na word?", "label"), ("Which group?", "B")]


@pytest.mark.parametrize(
    "cell",
    [
        "['x, y'\n \"it's\"]",
        "{'text': array(['x, y', \"it's\"], dtype=object), 'label': array(['A', 'B'], dtype='<U1')}",
    ],
)
def test_a_cell_may_hold_what_numpy_printed(read, cell):
    quoted = cell.replace('"', '""')
    assert read(f'question,choices,answer\n?,"{quoted}",A', "a.csv")[0].choices == ("x, y", "it's")


def test_a_column_of_printed_lists_of_one_gives_their_items(read):
    assert [row.answer for row in read("question,answer\n?,['x']\n!,['y']", "a.csv")] == ["x", "y"]
    assert [row.answer for row in read('question,answer\n?,"[0, 1]"\n!,[2]', "a.csv")] == ["[0, 1]", "[2]"]


def test_an_image_in_base64_may_be_shared_by_its_rows_index(read, tmp_path):
    photo = base64.b64encode((tmp_path / "pics" / "a.png").read_bytes()).decode()
    rows = read(f"index\tquestion\tanswer\timage\n7\t?\tx\t{photo}\n1007\t!\ty\t7\n", "a.tsv")
    assert [row.images[0].width for row in rows] == [40, 40]


def test_rows_may_be_keyed_by_id_or_stored_by_column(read):
    by_id = {"Q1": {"question": "?", "answer": "x"}, "q1": {"question": "!", "answer": "y"}}
    assert [(row.id, row.answer) for row in read(json.dumps(by_id), "a.json")] == [("Q1", "x"), ("q1", "y")]
    by_column = {"question": {"0": "?", "1": "!"}, "answer": {"0": "x", "1": "y"}}
    assert [row.answer for row in read(json.dumps(by_column), "a.json")] == ["x", "y"]


def test_science_qas_split_is_chosen_by_its_column_and_its_images_are_found(read, tmp_path):
    write(tmp_path, {"images/train/1/image.png": None, "images/test/2/image.png": None})
    row = {"question": "?", "choices": ["x", "y"], "answer": 0, "image": "image.png", "lecture": ""}
    [training] = read(json.dumps({1: row | {"split": "train"}, 2: row | {"split": "test"}}), "a.json")
    assert training.images[0].path == tmp_path / "images/train/1/image.png"
    [test] = read_examples(tmp_path / "a.json:test")
    assert (test.id, test.images[0].path) == ("2", tmp_path / "images/test/2/image.png")
    with pytest.raises(UserError, match="has no split 'dev', only test, train"):
        read_examples(tmp_path / "a.json:dev")


def test_a_split_column_divides_a_file_as_folders_do(read, tmp_path, caplog):
    table = "question,answer,Split\nA?,1,Train\nB?,2,test\nC?,3,dev\nD?,4, train. \nE?,5,\nF?,6,trian\n"
    assert [(row.id, row.answer) for row in read(table, "a.csv")] == [("train-1", "1"), ("train-2", "4")]
    assert "2 rows name no known split, and are not read" in caplog.text and "not used" not in caplog.text
    for splits, answer in ((TEST, "2"), (VALIDATION, "3")):
        assert [row.answer for row in read_examples(tmp_path / "a.csv", splits=splits)] == [answer]
    assert [row.id for row in read_examples(tmp_path / "a.csv:dev")] == ["dev-1"]
    with pytest.raises(UserError, match="has no split 'train', only test, validation; name one as"):
        read("question,answer,split\nB?,2,test\nC?,3,dev\n", "b.csv")
    with pytest.raises(UserError, match=r"c\.csv:3: 4 cells"):
        read("question,answer,split\nA?,1,train\nB,b?,2,train\nC?,3,test\n", "c.csv")


@pytest.mark.parametrize("values", [("test", "test"), ("left", "right")])
def test_a_split_column_that_sets_no_rows_apart_leaves_the_file_whole(read, values):
    rows = read([{"question": f"{n}?", "answer": "x", "split": value} for n, value in enumerate(values)])
    assert [row.id for row in rows] == ["row-1", "row-2"]


def test_a_named_sheet_is_divided_by_its_split_column_too(tmp_path):
    rows = [["question", "answer", "split"], ["A?", "a", "train"], ["B?", "b", "test"]]
    save_workbook(tmp_path / "a.xlsx", New=rows, Old=rows[:2])
    assert [row.answer for row in read_examples(tmp_path / "a.xlsx:New")] == ["a"]
    assert [row.id for row in read_examples(tmp_path / "a.xlsx:Old")] == ["Old-1"]


def test_a_category_is_the_label_of_a_text_but_not_the_answer_to_a_question(read):
    assert read("text,category\nMy parcel is late.,delivery\n", "a.csv")[0].answer == "delivery"
    assert read("text,category,target\nMy parcel is late.,delivery,urgent\n", "a.csv")[0].answer == "urgent"
    with pytest.raises(UserError, match="answer"):
        read("question,category\nWhy?,physics\n", "a.csv")


@pytest.mark.parametrize(
    "content",
    [
        'text\n"Late, my parcel"\nTwice, I was charged\n',
        'New tickets\n\nText\n"Late, my parcel"\n"Twice, I was charged"\n',
        'text,\n"Late, my parcel",\n"Twice, I was charged",\n',
        "date;text\nMay;Late, my parcel\nJune;Twice, I was charged\n",
    ],
)
def test_a_table_of_texts_alone_is_read_without_answers(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    rows = read_without_answers(tmp_path / "a.csv", DataConfig(question="Which?"))
    assert [row.question for row in rows] == ["Late, my parcel\n\nWhich?", "Twice, I was charged\n\nWhich?"]


def test_an_error_that_a_spreadsheet_saved_as_text_makes_a_bad_row_where_it_would_be_read(tmp_path):
    (tmp_path / "a.csv").write_text("text,label,split,note\nA,x,train,#REF!\nB,#N/A,train,\nC,y,#N/A,\nD,y,test,\n")
    reading = read_rows(tmp_path / "a.csv")
    assert [row.answer for row in reading.good] == ["x"]
    assert [row.cause for row in reading.bad] == ["'label' holds the error #N/A", "'split' holds the error #N/A"]
    assert len(read_without_answers(tmp_path / "a.csv:train", DataConfig(skip_bad_rows=True))) == 2


def test_an_error_in_an_old_workbook_makes_a_bad_row(tmp_path):
    book = pytest.importorskip("xlwt").Workbook()
    sheet = book.add_sheet("Quiz")
    for number, row in enumerate([["question", "answer", "context"], ["Why?", "So."], ["How?", "Thus."]]):
        for column, text in enumerate(row):
            sheet.write(number, column, text)
    sheet.row(1).set_cell_error(2, "#REF!")
    book.save(tmp_path / "a.xls")
    reading = read_rows(tmp_path / "a.xls")
    assert [row.question for row in reading.good] == ["How?"]
    assert [row.cause for row in reading.bad] == ["'context' holds the error #REF!"]


def test_a_json_object_of_splits_holds_rows_or_pairs(read, tmp_path):
    splits = {"train": [["Late.", "delivery"]], "val": [{"text": "Dear.", "label": "price"}], "test": []}
    [row] = read(json.dumps(splits), "a.json", question="Which?")
    assert (row.question, row.answer) == ("Late.\n\nWhich?", "delivery")
    assert [row.answer for row in read_examples(tmp_path / "a.json", splits=VALIDATION)] == ["price"]


def test_a_list_of_class_labels_keeps_their_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    labels = datasets.List(datasets.ClassLabel(names=["joy", "fear", "awe"]))
    features = datasets.Features(text=datasets.Value("string"), labels=labels)
    rows = datasets.Dataset.from_dict({"text": ["Boo.", "Oh."], "labels": [[1], [2, 0]]}, features)
    rows.to_parquet(tmp_path / "a.parquet")
    reading = read_rows(tmp_path / "a.parquet")
    assert [(row.answer, row.choices) for row in reading.good] == [("fear", ("awe", "fear", "joy"))]
    advice = reading.bad[0].cause.partition("--columns ")[2]
    assert [row.answer for row in read_examples(tmp_path / "a.parquet", DataConfig(columns=[advice]))] == [
        "fear",
        "awe",
    ]


def test_a_quote_in_a_tsv_file_is_text_where_it_quotes_no_cell(read):
    texts = ['"Hi" he said.', '"Never closed', "Plain.", 'A 5" nail.']
    content = "label\ttext\n" + "".join(f"x\t{text}\n" for text in texts) + 'y\t"Two\nlines."\n'
    rows = read(content, "a.tsv", question="Which?")
    assert [row.question.removesuffix("\n\nWhich?") for row in rows] == [*texts, "Two\nlines."]
    assert rows[3].source.endswith("a.tsv:5")


def test_a_topic_beside_a_pair_is_not_its_answer(read):
    assert read([{"text": "Why?", "topic": "sky", "chosen": "So.", "rejected": "No."}])[0].answer == "So."
