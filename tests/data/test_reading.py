import base64
import json
import pickle
import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image

from raft_fast.batch.example import Example
from raft_fast.data import images, records
from raft_fast.data.reading import read_examples
from raft_fast.errors import UserError

ROW = '{"id": "a", "question": "Café\u2028?", "answer": "0", "images": ["pics/a.png"], "positives": ["yes"]}'


@pytest.mark.parametrize(
    "content",
    [
        ROW,
        ROW.encode("utf-8-sig"),
        (ROW + "\r\n").encode("utf-16"),
        ROW + "\r\n\r\n  \r\n",
        ROW.encode("utf-16-be"),
        ROW.replace("\u2028", r"\u2028").encode("cp1252"),
        ROW.replace("é", "e\u0301"),
        f"[\n  {ROW},\n]",
        json.dumps(json.loads(ROW), indent=2),
        json.dumps({"version": 1, "data": [json.loads(ROW)]}, indent=2),
        ROW.replace("pics/a.png", r"C:\\Users\\me\\pics\\a.png"),
        ROW.replace("pics/a.png", "a.png"),
        ROW.replace('"question"', '" Question"'),
        ROW.replace('"0"', "0"),
        ROW.replace('["yes"]', '"yes", "negatives": null, "system": ""'),
        ROW.replace('["pics/a.png"]', r'"pics\\a.png"'),
    ],
)
def test_an_ordinary_file_reads_as_a_clean_one(read, content):
    [row] = read(content)
    assert row == Example("a", "Café\u2028?", "0", images=row.images, positives=("yes",), source=row.source)
    assert [(image.width, image.height) for image in row.images] == [(40, 30)]


@pytest.mark.parametrize(
    ("written", "answer"), [("1.50", "1.50"), ('"007"', "007"), ('"NA"', "NA"), ("false", "false")]
)
def test_an_answer_stays_as_written(read, written, answer):
    assert read(f'{{"question": "?", "answer": {written}}}')[0].answer == answer


def test_every_bad_row_is_reported_with_its_file_line_and_cause(read, tmp_path):
    def row(**fields):
        return json.dumps({"question": "?", "answer": "x"} | fields).encode()

    whole = (tmp_path / "pics" / "a.png").read_bytes()
    (tmp_path / "cut.png").write_bytes(whole[: len(whole) // 2])
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + whole[24:29]
    (tmp_path / "huge.png").write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    Image.new("RGB", (4, 4)).save(tmp_path / "program.png", "EPS")
    causes = {
        row(extra=json.loads("[" * 40 + "]" * 40)): "the limit is 32 levels",
        row(answer="x" * 1_000_001): "the limit is 1,000,000",
        row(images=["huge.png"]): "400000000 pixels",
        row(images=["program.png"]): "not in a format",
        row(images=["pics"]): "is not a file",
        row(images=["data:image/png;base64,AAAA"]): "cannot be read",
        row(videos=["a.mp4"]): "only text and images",
        b'{"question": "?", ': "not valid JSON",
        b"[1]": "one JSON object",
        b"[" * 100_000: "nested too deeply",
        b'{"question": "caf\xe9", "answer": "x"}': "save the file as UTF-8",
        b'{"question": "?", "answer": "x", "Answer": "y"}': "'answer' is given twice",
        row(answer=None): "'answer' is missing",
        row(answer=float("nan")): "'answer' is missing",
        row(question={"body": "?"}): "'question' must be text",
        row(negatives=["fine", " "]): "item 2 of 'negatives' is missing or empty",
        row(negativs="x"): "did you mean 'negatives'",
        row(images=["none.png"]): "none.png cannot be read: No such file",
        row(images=["cut.png"]): "cut.png cannot be read",
        row(images=["rows.jsonl"]): "not in a format",
        row(choices=["y", "z"]): "neither one of the choices",
        row(choices=["x"] * 27): "the limit is 26",
        row(id="a"): "already used at",
    }
    with pytest.raises(UserError) as error:
        read(b"\n".join([ROW.encode(), b"", *causes]), encoding="utf-8")
    for number, (message, cause) in enumerate(zip(str(error.value).splitlines()[:-1], causes.values(), strict=True), 3):
        assert message.startswith(f"{tmp_path / 'rows.jsonl'}:{number}: ")
        assert cause in message


def test_an_empty_or_missing_file_is_named(read, tmp_path):
    with pytest.raises(UserError, match=r"rows\.jsonl: there are no rows"):
        read("\n")
    with pytest.raises(UserError, match=r"none\.jsonl: cannot read"):
        read_examples(tmp_path / "none.jsonl")


@pytest.mark.parametrize(
    ("answer", "wrong"), [("mall", ("Food Court",)), ("food court", ("mall", "mall")), ("B", ("A", "C")), ("D", None)]
)
def test_wrong_answers_take_the_form_of_the_right_one(answer, wrong):
    assert Example("", "?", answer, choices=("mall", "Food Court", "mall")).wrong_answers() == wrong


def test_bad_rows_are_skipped_only_on_request_and_counted(read, caplog):
    content = f'{ROW}\n{{"question"\n{ROW}\n{{"question": "?", "answer": 1}}\n'
    with pytest.raises(UserError, match=r"2 of the 4 rows of .* are bad; --skip-bad-rows"):
        read(content)
    assert [row.id for row in read(content, skip_bad_rows=True)] == ["a", "row-4"]
    assert "left out 2 of the 4 rows" in caplog.text and "rows.jsonl:3: the id 'a'" in caplog.text
    with pytest.raises(UserError, match="no row of"):
        read("{\n{", skip_bad_rows=True)


@pytest.mark.parametrize(("content", "place"), [("{0}\n{1}\n", "jsonl:2"), ("[{0},\n{1}]", r"jsonl:2 \(item 2\)")])
def test_a_row_over_the_size_limit_is_refused_alone(read, monkeypatch, content, place):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 200)
    with pytest.raises(UserError, match=f"{place}: the row is too large.*\n1 of the 2 rows"):
        read(content.format(ROW, json.dumps({"question": "?", "answer": "x", "notes": ["x" * 90] * 9})))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f"[{ROW},\n{{]", r"a\.json:2: not valid JSON"),
        ("a.json", f"[{ROW},", "cut short"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "question,answer\n这是什么鸟?,黄莺".encode("gbk"), r"csv: .*save the file as.*--encoding"),
        ("a.csv", 'question,answer\n"Why?,a\nHow?,b\n', r"a\.csv:2: up to line 3, not valid CSV"),
        ("a.pkl", pickle.dumps([{"question": "?", "answer": "x"}]), "not JSON Lines, JSON, CSV"),
        ("a.yaml", "- question: why", "not JSON Lines, JSON, CSV"),
    ],
)
def test_a_fault_that_hides_other_rows_is_never_skipped(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(content, name, skip_bad_rows=True)


def test_an_image_that_two_folders_could_hold_is_not_guessed(read, tmp_path):
    (tmp_path / "test_images").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "test_images" / "a.png")
    with pytest.raises(UserError, match=r"a\.png is in both"):
        read(ROW.replace("pics/a.png", "a.png"))


def test_a_url_is_fetched_only_on_request_and_only_once(read, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        row = ROW.replace("pics/", f"http://127.0.0.1:{server.server_port}/pics/")
        with pytest.raises(UserError, match="only with --download-images"):
            read(row)
        assert not asked
        assert read(row, download_images=True) == read(row, download_images=True) == read(ROW)
        assert asked == ["/pics/a.png"]
        with pytest.raises(UserError, match=r"jsonl:1: image .*none\.png cannot be fetched: HTTP Error 404"):
            read(row.replace("a.png", "none.png"), download_images=True)
        server.shutdown()


def test_a_cache_that_cannot_be_written_is_no_bad_row(read, tmp_path):
    embedded = base64.b64encode((tmp_path / "pics" / "a.png").read_bytes()).decode()
    row = ROW.replace("pics/a.png", f"data:image/png;base64,{embedded}")
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match=r"^[^\n]*set XDG_CACHE_HOME$"):
        read(row, skip_bad_rows=True)
    (tmp_path / "cache").unlink()
    assert read(row) == read(ROW)


def test_a_reply_that_is_too_large_or_no_image_is_not_cached(read, tmp_path, monkeypatch):
    (tmp_path / "pics" / "page.png").write_text("<html>Sign in</html>")
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 500)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for name, cause in {"a.png": "over the limit of 500 bytes", "page.png": "cannot be read"}.items():
            with pytest.raises(UserError, match=f"cannot be fetched: the image .*{cause}"):
                read(
                    ROW.replace("pics/a.png", f"http://127.0.0.1:{server.server_port}/pics/{name}"),
                    download_images=True,
                )
        server.shutdown()
    assert list(images.cache_folder().glob("*")) == []


def test_several_files_are_each_read_their_own_way_and_keep_their_ids_apart(read, tmp_path):
    for name, answer in (("a.jsonl", 0), ("b.jsonl", 2)):
        read([{"question": "?", "choices": ["x", "y"], "answer": answer}], name)
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    assert [(row.id, row.answer) for row in read_examples(paths)] == [("1/row-1", "x"), ("2/row-1", "y")]
    assert read_examples(paths[:1]) == read_examples(paths[0])
    with pytest.raises(UserError, match=r"a\.jsonl is given twice"):
        read_examples([*paths, paths[0]])
    paths[1].write_text("")
    with pytest.raises(UserError, match=r"b\.jsonl: there are no rows"):
        read_examples(paths)
