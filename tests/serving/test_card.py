import json
import shlex
import shutil

import pytest
import transformers as hf
from markdown_it import MarkdownIt
from PIL import Image

from raft_fast.batch.task import Task
from raft_fast.evaluation.trained_on import read_trained_on
from raft_fast.families import load_family
from raft_fast.serving.card import add_evaluations_to_card, card_text
from raft_fast.serving.saved import SavedModel
from raft_fast.serving.servers import BASE_URL, adapter_servers, grammar_fields, whole_model_servers
from raft_fast.store.trained import training_recipe
from tests.launching import write_recipe
from tests.serving.conftest import QUESTION
from tests.serving.test_served import obeying

PROMPT = f"{QUESTION}\nA. red\nB. tan"


def blocks(card, language):
    return [token.content for token in MarkdownIt().parse(card) if token.type == "fence" and token.info == language]


@pytest.mark.parametrize("name", ["run/adapter", "merged"])
def test_users_text_stays_text_and_no_path_is_published(classifier, tiny_model, name):
    card = (classifier / name / "README.md").read_text()
    assert blocks(card, "text") == [PROMPT + "\n", "red\ntan\n"]
    page = MarkdownIt().render(card)
    assert "<img" not in page and "<a " not in page and page.count("<h1>") == 1
    assert str(classifier.parent) not in card and str(tiny_model("qwen2_5_vl")[0]) not in card
    assert "objective: sft" in card and "- The run's validation rows: accuracy" in card


def test_an_export_holds_no_path_and_no_record_of_the_rows(classifier, tiny_model):
    published = b"".join(path.read_bytes() for path in (classifier / "merged").iterdir())
    digests = read_trained_on(classifier / "run/adapter").prompts
    for private in (str(classifier.parent), str(tiny_model("qwen2_5_vl")[0].parent), *digests):
        assert private.encode() not in published
    assert training_recipe(classifier / "merged").objective == "sft"
    assert training_recipe(classifier / "run/adapter").model == str(tiny_model("qwen2_5_vl")[0])


def test_an_evaluation_by_a_matcher_names_it_without_its_path(classifier):
    metrics = json.loads((classifier / "run/test/metrics.json").read_text())
    metrics["settings"]["matcher"] = "/home/me/lenient.py:same"
    assert "- `test`, judged by `lenient.py:same`: accuracy" in card_text(classifier / "merged", None, None, [metrics])


def test_the_example_request_runs_and_sends_the_trained_prompt(classifier, server, tmp_path, monkeypatch):
    server.behaviour = lambda body, number: {"choices": [{"message": {"content": "red"}}]}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(b"abc")
    (program,) = blocks((classifier / "merged/README.md").read_text(), "python")
    exec(program.replace(BASE_URL, server.url), {})
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,YWJj"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": PROMPT}]}]
    assert server.requests == [
        {"model": "merged", "messages": messages, "temperature": 0} | grammar_fields(["red", "tan"])
    ]


@pytest.mark.parametrize(
    ("ranks", "behaviour", "printed"),
    [
        ("names", obeying("grammar"), '<b>```"99'),
        ("names", obeying("structured_outputs"), '<b>```"99'),
        ("names", obeying(None), "None"),
        ("names", obeying(None, refuses_others=True), "None"),
        (None, obeying("grammar"), "tardy"),
    ],
)
def test_a_card_lists_all_classes_and_its_request_prints_no_other(tmp_path, server, capsys, ranks, behaviour, printed):
    classes = tuple(f'<b>```"{number}' for number in range(100))
    Task(question="Which?", classes=classes, ranks=ranks).save(tmp_path)
    card = card_text(tmp_path, None, None)
    assert tuple(blocks(card, "text")[-1].splitlines()) == classes and "<b>" not in MarkdownIt().render(card)
    server.behaviour = behaviour
    exec(blocks(card, "python")[0].replace(BASE_URL, server.url), {})
    assert capsys.readouterr().out == printed + "\n"


def test_an_evaluation_is_shown_for_its_own_weights_alone(classifier, tiny_model, tmp_path):
    line = "1 of them training rows, 2 of them in classes that training lacks"
    assert line in (classifier / "merged/README.md").read_text()
    adapter = shutil.copytree(classifier / "run", tmp_path / "run") / "adapter"
    base = str(tiny_model("qwen2_5_vl")[0])
    add_evaluations_to_card(adapter, str(tiny_model("qwen2_vl")[0]))
    assert line not in (adapter / "README.md").read_text()
    add_evaluations_to_card(adapter, base)
    assert line in (adapter / "README.md").read_text()
    shutil.copy(tiny_model("qwen2_5_vl")[1] / "adapter_model.safetensors", adapter)
    add_evaluations_to_card(adapter, base)
    assert line not in (adapter / "README.md").read_text()
    (adapter / "README.md").write_text("Mine.")
    add_evaluations_to_card(adapter, base)
    assert (adapter / "README.md").read_text() == "Mine."


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_an_unmerged_adapters_command_gives_the_base_processor_the_trained_image_size(family, tiny_model, tmp_path):
    model, adapter = tiny_model(family)
    trained = load_family(str(model), max_image_tokens=4).processor
    trained.save_pretrained(shutil.copytree(adapter, tmp_path / "adapter"))
    vllm = shlex.split(adapter_servers(SavedModel.read(tmp_path / "adapter"), "adapter", "base")[0].commands[0])
    options = json.loads(vllm[vllm.index("--mm-processor-kwargs") + 1])

    def shape(processor, **options):
        images = [Image.new("RGB", (280, 168))]
        return processor.image_processor(images=images, return_tensors="pt", **options)["pixel_values"].shape

    base = hf.AutoProcessor.from_pretrained(model)
    assert shape(base, **options) == shape(trained) != shape(base)
    assert vllm[vllm.index("--max-lora-rank") + 1] == "8"  # the least that vLLM takes


def test_an_adapter_of_the_vision_encoder_must_be_merged(classifier, tmp_path):
    adapter = shutil.copytree(classifier / "run/adapter", tmp_path / "adapter")
    assert "--enable-lora" in card_text(adapter, None, None)
    recipe = training_recipe(adapter).model_copy(update={"train_vision": True})
    write_recipe(recipe, adapter / "recipe.yaml")
    assert "--enable-lora" not in card_text(adapter, None, None) and "Always merge this adapter first" in card_text(
        adapter, None, None
    )


def test_every_server_is_given_the_exports_precision(classifier):
    servers = whole_model_servers(SavedModel.read(classifier / "merged"), "my model")
    commands = {each.title: shlex.split(" ".join(each.commands)) for each in servers}
    for title in ("transformers", "vLLM", "SGLang"):
        assert commands[title][commands[title].index("--dtype") + 1] == "float32" and "my model" in commands[title]
    assert " ".join(commands["llama.cpp"]).endswith("--image-max-tokens 4") and "f32" in commands["llama.cpp"]


def test_a_text_task_shows_its_system_prompt_and_the_place_of_the_text(tiny_model, tmp_path):
    adapter = shutil.copytree(tiny_model("llama")[1], tmp_path / "adapter")
    Task(question="Which mood?", choices=("glad", "sad"), system="Be brief.").save(adapter)
    assert blocks(card_text(adapter, None, None), "text") == [
        "Be brief.\n",
        "YOUR TEXT\n\nWhich mood?\nA. glad\nB. sad\n",
    ]
