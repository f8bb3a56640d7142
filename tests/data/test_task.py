"""One question, one list of choices and one system prompt for a data set, and for all that its model is asked later."""

import json
import shutil
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raft_fast.batch.task import Task, TemplateOptions
from raft_fast.commands.inputs import read_inputs
from raft_fast.config import DataConfig, ModelConfig, TrainConfig
from raft_fast.data.reading import TEST, Part, read_data_set, read_examples, read_without_answers
from raft_fast.data.task import task_of
from raft_fast.errors import UserError
from raft_fast.judge import judge
from raft_fast.store.recipes import as_yaml
from raft_fast.store.run_folder import OUTPUTS, RunFolder, run_identity
from raft_fast.store.trained import task_in, trained_task
from tests.data.published import write, write_examples

LABELS = ["positive", "negative", "neutral", "Pos", "neg", "sport", "0"]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts(*labels):
    return [{"text": f"Text<br />{number}.", "label": label} for number, label in enumerate(labels)]


def classes(folder, *names):
    return write(folder, dict.fromkeys(f"{name}/{folder.name}.png" for name in names))


def prompts(rows):
    return [row.turns(row.question_with_choices) for row in rows]


def read_parts(training, test, **settings):
    return [part.good for part in read_data_set([Part(training), Part(test, TEST)], DataConfig(**settings))]


@given(st.lists(st.sampled_from(LABELS), min_size=1, max_size=4), st.sampled_from([None, "Mood?"]), st.booleans())
def test_changing_a_rows_label_never_changes_its_prompt(tmp_path_factory, labels, question, is_held_out):
    """The first row takes each of the data set's labels in turn; a second file keeps them all."""
    folder = tmp_path_factory.mktemp("labels")
    others = save(folder / "others.jsonl", texts(*labels))
    seen = set()
    for label in labels:
        one = save(folder / "one.jsonl", texts(label))
        training, test = read_parts(*([others, one] if is_held_out else [one, others]), question=question)
        seen.add((test if is_held_out else training)[0].question_with_choices)
        assert len({(row.task_question, row.choices) for row in training + test}) == 1
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("labels", "ending", "answers"),
    [
        (["Pos", "neg"], "Is this review negative or positive?\nA. negative\nB. positive", ["positive", "negative"]),
        (
            ["positive", "neutral", "negative", "Neutral", "negative."],
            "What is the label of this text?\nA. negative\nB. neutral\nC. positive",
            ["positive", "neutral", "negative", "neutral", "negative"],
        ),
        (["positive", "sport"], "What is the label of this text?", ["positive", "sport"]),
    ],
)
def test_a_file_of_labelled_texts_has_one_prompt(read, labels, ending, answers):
    rows = read(texts(*labels))
    assert {row.question_with_choices.partition("\n\n")[2] for row in rows} == {ending}
    assert [row.answer for row in rows] == answers


def test_image_folders_share_one_list_of_classes(tmp_path):
    first, second = classes(tmp_path / "a", "1.Red_Fox", "2.owl"), classes(tmp_path / "b", "1.elk", "2.red fox")
    for rows in (read_examples([first, second]), list(chain(*read_parts(first, second)))):
        assert {row.choices for row in rows} == {("Red Fox", "elk", "owl")}
        assert rows[0].answer == rows[3].answer


def test_a_test_folder_is_asked_as_the_sampled_rows_were_even_for_a_class_that_they_lack(tmp_path):
    sampled = read_examples(classes(tmp_path / "a", "fox", "owl"), DataConfig(question="Who?"))
    write_examples(tmp_path / "sampled.jsonl", sampled)
    training, test = read_parts(tmp_path / "sampled.jsonl", classes(tmp_path / "b", "elk", "fox"))
    assert {row.question_with_choices for row in training + test} == {"Who?\nA. fox\nB. owl"}
    assert [row.answer for row in test] == ["elk", "fox"]

    task = task_of(training, Task())
    write_examples(tmp_path / "test.jsonl", test)
    assert prompts(read_examples(tmp_path / "test.jsonl", None, TEST, task=task)) == prompts(test)


@pytest.mark.parametrize(
    ("labelled", "question"),
    [
        (texts("neg", "pos"), None),
        (texts("neg", "pos"), "Mood?\n\nBe brief."),
        (texts("negative", "neutral", "positive"), None),
        (texts("sport"), "Topic?\n\nBe brief."),
        ([row | {"system": "You sort news."} for row in texts("sport", "art")], None),
        ([*texts("neg", "pos"), {"question": "2 + 2?", "answer": "4"}], None),
        ([{"question": f"Is {n} odd?", "choices": ["yes", "no"], "answer": "no"} for n in (2, 4)], None),
    ],
)
def test_the_task_survives_canonical_rows_and_asks_bare_rows_as_they_were_trained(tmp_path, labelled, question):
    rows = read_examples(save(tmp_path / "labelled.jsonl", labelled), DataConfig(question=question))
    write_examples(tmp_path / "sampled.jsonl", rows)
    task_of(read_examples(tmp_path / "sampled.jsonl"), Task()).save(tmp_path)
    task = Task.load(tmp_path)
    assert task == task_of(rows, Task())

    bare = [{name: row[name] for name in row.keys() & {"text", "question"}} for row in labelled]
    asked = read_without_answers(save(tmp_path / "bare.jsonl", bare), DataConfig(), task)
    assert prompts(asked) == prompts(rows)
    assert prompts(read_examples(tmp_path / "labelled.jsonl", None, TEST, task=task)) == prompts(rows)


def test_rows_of_another_task_do_not_get_choices_that_rule_their_answers_out(read, tmp_path):
    task = task_of(read(texts("neg", "pos")), Task())
    sums = save(tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(3)])
    assert {row.choices for row in read_examples(sums, None, TEST, task=task)} == {()}
    [topic, _] = read_examples(save(tmp_path / "topics.jsonl", texts("sport", "art")), task=task)
    assert topic.question_with_choices.endswith("What is the label of this text?")


def test_an_adapter_from_before_tasks_takes_no_task_from_rows_that_cannot_be_verified(tmp_path):
    data = classes(tmp_path / "set", "fox", "owl")
    (tmp_path / "recipe.yaml").write_bytes(as_yaml(TrainConfig(data=data, question="Who?", instruction="Think.")))
    task = trained_task(ModelConfig(adapter=tmp_path))
    assert (task.question, task.choices, task.instruction) == ("Who?", (), "Think.")
    assert task.template == TemplateOptions(framing="prompt")
    assert prompts(read_examples(data, None, TEST, task=task)) == prompts(
        read_examples(data, DataConfig(question="Who?"))
    )
    with pytest.raises(UserError, match=r"set\.png: .* give --question"):
        read_without_answers(data, DataConfig(), task)
    [row, _] = read_without_answers(data, DataConfig(question="Which?"), task, ["fox", "elk"])
    assert row.question_with_choices == "Which?\nA. fox\nB. elk"


def test_a_damaged_task_is_named(tmp_path):
    (tmp_path / "task.json").write_text('{"choices": 3}')
    with pytest.raises(UserError, match=r"task\.json: not a valid task: choices"):
        task_in(tmp_path)


def test_training_on_from_an_adapter_keeps_its_task_in_the_templates_own_format(tiny_model, tmp_path):
    model, adapter = tiny_model("llama")
    adapter = shutil.copytree(adapter, tmp_path / "adapter")
    saved = Task(question="Mood?", choices=("bad", "fair", "good"), system="Judge.")
    saved.model_copy(update={"template": TemplateOptions(framing="prompt")}).save(adapter)
    data = save(tmp_path / "more.jsonl", texts("bad", "good"))
    config = TrainConfig(model=str(model), adapter=adapter, data=data, objective="sft", output=tmp_path / "run")
    inputs = read_inputs(config)
    assert inputs.training[0].question_with_choices == "Text<br />0.\n\nMood?\nA. bad\nB. fair\nC. good"
    found = {"classes": saved.choices, "ranks": "names"}
    assert inputs.encoder.task == saved.with_settings(config).model_copy(update=found)


def test_a_resumed_run_keeps_its_checkpoints_template_options_and_a_new_run_in_its_place_does_not(tiny_model, tmp_path):
    data = save(tmp_path / "rows.jsonl", texts("positive", "neutral", "negative"))
    config = TrainConfig(model=str(tiny_model("llama")[0]), data=data, objective="sft", output=tmp_path / "run")
    folder = RunFolder(config.output)
    [then] = read_data_set([Part(data)], config)
    folder.begin(config, run_identity(config, then.good, []))
    (checkpoint := folder.checkpoint(1)).mkdir(parents=True)

    resumed = read_inputs(config.model_copy(update={"overwrite": True}))
    assert (resumed.training, resumed.encoder.task.template.framing) == (then.good, "prompt")
    new = read_inputs(config.model_copy(update={"overwrite": True, "lr": 0.5}))
    assert (new.training, new.encoder.task.template.framing) == (read_examples(data), "template")

    Task(template=TemplateOptions(date="2001-02-03")).save(checkpoint)
    OUTPUTS.record_folder(checkpoint)
    assert read_inputs(config).encoder.task.template.date == "2001-02-03"


def photos(folder, names, question="Which fruit?"):
    """Rows that all have one question of their own, as a user writes them."""
    classes(folder, *names, "spare")
    rows = [{"images": [f"{name}/{folder.name}.png"], "question": question, "answer": name} for name in names]
    return save(folder / "rows.jsonl", rows + [row | {"images": [f"spare/{folder.name}.png"]} for row in rows])


def asked(*answers):
    return [{"text": f"Text {number}.", "answer": answer} for number, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "question", "expected"),
    [
        (texts("card_lost", "refund"), None, ("card_lost", "refund")),
        (texts("2", "1", "2"), None, ("1", "2")),
        (texts("Refund", "refund", "refund", "a", "A"), None, ("A", "a", "refund")),
        (texts("Salem, Oregon", "Salem, Ohio", "Bend, Oregon"), None, ("Bend, Oregon", "Salem, Ohio", "Salem, Oregon")),
        (texts("price", "delivery", "price, delivery"), None, ()),
        (asked("late", "lost", "late", "lost"), "Why?", ("late", "lost")),
        (asked("late", "lost", "torn"), "Why?", ()),
        (asked("3", "4", "3", "4"), "How many?", ()),
        ([{"question": f"Is {n} odd?", "answer": ["no", "yes"][n % 2]} for n in range(4)], None, ()),
    ],
)
def test_only_a_file_that_is_plainly_one_of_classes_has_them(read, rows, question, expected):
    found = read(rows, question=question)
    assert {row.classes for row in found} == {expected}
    assert task_of(found, Task()).classes == expected
    assert not expected or all(row.answer in expected for row in found)


@pytest.mark.parametrize("count", [3, 30])
def test_given_classes_survive_stored_rows_that_lack_some_and_reach_every_later_row(read, tmp_path, count):
    names = tuple(f"kind_{number}" for number in range(count))
    (tmp_path / "classes.txt").write_text("\r\n".join(names) + "\r\n\r\n", "utf-8-sig")
    rows = read(texts("Kind 0", "kind_1"), classes=tmp_path / "classes.txt")
    write_examples(tmp_path / "stored.jsonl", rows)
    assert (tmp_path / "stored.jsonl").read_text().count("task_classes") == 1
    task = task_of(read_examples(tmp_path / "stored.jsonl"), Task())
    assert (set(task.classes), task.choices) == (set(names), names if count <= 26 else ())

    held_out = read_examples(save(tmp_path / "test.jsonl", texts("KIND_2", "other")), None, TEST, task=task)
    bare = read_without_answers(save(tmp_path / "bare.jsonl", [{"text": "New."}]), DataConfig(), task)
    assert [row.answer for row in rows + held_out] == ["kind_0", "kind_1", "kind_2", "other"]
    assert {(row.classes, row.choices) for row in held_out + bare} == {(task.classes, task.choices)}


def test_classes_are_given_to_rows_with_their_own_questions_and_a_label_outside_them_is_a_bad_row(read):
    rows = [{"question": "Is 2 odd?", "answer": "no"}, {"question": "Is 3 odd?", "answer": "maybe"}]
    with pytest.raises(UserError, match=r"rows\.jsonl:2: its answer 'maybe' is not in --classes"):
        read(rows, classes=("yes", "no"))
    [row] = read(rows[:1], classes=("yes", "no"))
    assert (row.classes, row.choices) == (("yes", "no"), ())
    with pytest.raises(UserError, match="names with spaces between them"):
        read(rows, classes=("yes,no",))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_held_out_photos_are_asked_and_spelled_as_the_weights_were_trained(tmp_path, is_prepared):
    names = ("Golden-Delicious", "Pink_Lady")
    task = task_of(read_examples(photos(tmp_path / "a", names)), Task())
    assert (task.question, task.choices, task.classes) == ("Which fruit?", (), names)
    test = classes(tmp_path / "b", "Golden_Delicious", "Pink_Lady")
    if is_prepared:
        write_examples(tmp_path / "test.jsonl", read_examples(test))
        test = tmp_path / "test.jsonl"
    rows = read_examples(test, None, TEST, task=task)
    assert [(task.user_text(row, False), row.answer, row.classes) for row in rows] == [
        ("Which fruit?", name, names) for name in names
    ]
    assert read_parts(tmp_path / "a/rows.jsonl", test)[1] == rows


def test_a_new_task_puts_what_texts_share_first_and_a_stored_one_keeps_its_order(read, tmp_path):
    rows = read(texts("bad", "good"), question="Mood?", classes=("bad", "good"), system="Judge.")
    task = task_of(rows, Task.new())
    assert task.system == "Judge."
    assert task.user_text(rows[0], False) == "Mood?\nA. bad\nB. good\n\nText<br />0."
    stored = task.model_dump()
    del stored["template"]["question_first"]
    assert Task(**stored).user_text(rows[0], False) == "Text<br />0.\n\nMood?\nA. bad\nB. good"

    [photo] = read([{"text": "Seen.", "image": "pics/a.png", "label": "bad"}], question="Mood?")
    assert task.user_text(photo, False) == "Seen.\n\nMood?"
    own = read([{"question": f"Text {n}.\n\nMood?", "answer": "bad"} for n in range(2)])
    assert task_of(own, Task.new()).user_text(rows[0], False).startswith("Text")


@pytest.mark.parametrize("given", [(), ("price", "delivery", "size")])
def test_answers_that_list_several_labels_have_those_in_place_of_classes(read, given):
    rows = read(texts("price", "delivery", "price, delivery"), classes=given)
    assert {(row.classes, row.choices, row.labels) for row in rows} == {((), (), ("delivery", "price", *given[2:]))}


@pytest.mark.parametrize("answers", [("size, price", "delivery"), ("size", "price")])
def test_a_few_held_out_answers_list_labels_because_the_training_ones_did(read, tmp_path, answers):
    task = task_of(read(texts("price", "size", "price, size")), Task.new())
    rows = read_examples(save(tmp_path / "test.jsonl", texts(*answers)), splits=TEST, task=task)
    assert not any(row.classes for row in rows)
    assert judge("price, size", rows[0]).verdict == ("right" if "," in answers[0] else "wrong")


def test_a_question_that_no_row_is_asked_is_refused_with_columns_that_ask_it(read):
    table = "body,kind\nIt is late,delivery\nIt is dear,price\n"
    with pytest.raises(UserError, match="write text=body in place of question=body"):
        read(table, "rows.csv", columns=("question=body", "answer=kind"), question="Which?")
    rows = read(table, "rows.csv", columns=("text=body", "answer=kind"), question="Which?")
    assert rows[0].question == "It is late\n\nWhich?"


def test_training_leaves_out_misplaced_traces_and_validation_rows_that_it_trains_on(tiny_model, tmp_path, caplog):
    right, wrong, unmarked = "Add. <answer>4</answer>", "Guess. <answer>5</answer>", "5"
    row = {"question": "2 + 2?", "answer": "4", "positives": [right, wrong, unmarked], "negatives": [wrong, right]}
    data = save(tmp_path / "rows.jsonl", [row])
    held_out = save(tmp_path / "held.jsonl", [row, row | {"question": "1 + 3?"}])
    config = TrainConfig(model=str(tiny_model("llama")[0]), data=data, eval_data=held_out, output=tmp_path / "run")
    inputs = read_inputs(config)
    assert (inputs.training[0].positives, inputs.training[0].negatives) == ((right, unmarked), (wrong,))
    assert [row.question for row in inputs.held_out] == ["1 + 3?"] and not inputs.validates_on_training_rows
    assert "rows.jsonl:1, have traces" in caplog.text and "1 of 2 validation rows are training rows" in caplog.text

    (tmp_path / "mine.py").write_text("def same(prediction, answer):\n    return prediction == '5'")
    inputs = read_inputs(config.model_copy(update={"matcher": f"{tmp_path}/mine.py:same", "eval_data": data}))
    assert inputs.training[0].positives == (wrong, unmarked) and inputs.validates_on_training_rows
