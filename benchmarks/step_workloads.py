"""Qwen2.5-VL with random weights, and rows of random words and pixels at the reference shapes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from raft_fast.batch.example import Example
from raft_fast.batch.images import inspect_image
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import packed_length
from raft_fast.config import TrainConfig
from raft_fast.families import load_family
from raft_fast.families.base import VisionFamily
from raft_fast.families.other import OtherVisionFamily


class Shape(NamedTuple):
    """In tokens. A trace's prompt has 10 more, for the instruction."""

    image: tuple[int, int] | None
    text: int
    answer: int
    trace: int


SHAPES = {"cub": Shape((16, 16), 44, 12, 210), "large": Shape((32, 40), 44, 12, 210), "text": Shape(None, 80, 4, 120)}

# vocabulary, hidden, MLP, layers, heads, KV heads; then the tower's blocks, width, MLP and heads
SIZES = {
    "7b": (152_064, 3584, 18_944, 28, 28, 4, 32, 1280, 3420, 16),
    # SmolLM2-135M, with a tower of a tenth of it, as the 7B has
    "small": (49_152, 576, 1536, 30, 9, 3, 16, 224, 600, 4),
    "tiny": (1024, 32, 32, 2, 2, 1, 2, 16, 16, 1),
}
_WORDS = [f"w{index}" for index in range(1000)]
_SPECIALS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
    "<|video_pad|>",
]
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }} {% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant ' if add_generation_prompt }}"
)
_TOKEN_PIXELS = 28


def save_family(size: str, folder: Path) -> VisionFamily:
    """Its tokenizer makes one token of each word, so a text's length is exact."""
    vocabulary, hidden, mlp, layers, heads, kv_heads, blocks, width, tower_mlp, tower_heads = SIZES[size]
    ids = {word: index for index, word in enumerate([*_SPECIALS, "?", "user", "assistant", *_WORDS])}
    words = Tokenizer(models.WordLevel(ids, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(_SPECIALS)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    parts = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
    hf.Qwen2_5_VLProcessor(*parts, chat_template=_TEMPLATE).save_pretrained(folder)
    sections = [hidden // heads * sixteenths // 16 for sixteenths in (2, 3, 3)]
    text = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    text |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "bos_token_id": 0, "eos_token_id": 2}
    tower = {"depth": blocks, "hidden_size": width, "intermediate_size": tower_mlp, "num_heads": tower_heads}
    hf.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}},
        vision_config=tower | {"out_hidden_size": hidden, "fullatt_block_indexes": list(range(7, blocks, 8))},
        vision_start_token_id=3,
        image_token_id=4,
        vision_end_token_id=5,
        video_token_id=6,
        tie_word_embeddings=False,
    ).save_pretrained(folder)
    family = load_family(str(folder), max_image_tokens=1280)
    assert isinstance(family, VisionFamily)
    return family


@dataclass(frozen=True)
class Workload:
    """Every step takes all the examples, which share nothing but the template."""

    family: VisionFamily
    stock: Any
    config: TrainConfig
    encoder: SequenceEncoder
    examples: list[Example]
    groups: list[list[TokenSequence]]  # y, z+ and z- of each

    def model(self) -> Any:
        """A stock model of its own, on the same frozen weights."""
        return copy.deepcopy(self.stock, {id(value): value for value in self.stock.parameters()})

    def without_family_file(self) -> "Workload":
        """The same model and rows, run as those of an architecture that we don't know."""
        family = OtherVisionFamily(
            self.family.name, self.family.config, self.config.max_image_tokens, why_not_packed="for this benchmark"
        )
        return replace(self, family=family, encoder=SequenceEncoder(family, Task.of(self.config)))

    def useful_flops(self, kinds: slice) -> int:
        """Of the linear layers, forward and backward, for those of y, z+ and z-, if no token were run twice."""
        groups = [group[kinds] for group in self.groups]
        layers = self.stock.get_decoder().layers
        return 4 * (
            packed_length([each for group in groups for each in group], "all")
            * sum(value.numel() for value in layers.parameters())
            + sum(len(sequence.reply) for group in groups for sequence in group) * self.stock.lm_head.weight.numel()
        )

    def pixels(self, sequences: Sequence[TokenSequence]) -> dict[str, torch.Tensor]:
        """Each sequence's own copy, as a stock collator gives them."""
        inputs = [self.family.stock_inputs(torch.from_numpy(each.tokens), each.images) for each in sequences]
        names = ("pixel_values", "image_grid_thw") if sequences[0].images else ()
        return {name: torch.cat([each[name] for each in inputs]).to(self.stock.device) for name in names}


def workload(family: VisionFamily, stock: Any, shape: Shape, n_examples: int, folder: Path) -> Workload:
    rng = np.random.default_rng(0)

    def text(n_tokens: int) -> str:
        return " ".join(rng.choice(_WORDS, n_tokens))

    examples = []
    for index in range(n_examples):
        images = []
        if shape.image:
            coarse = Image.fromarray(rng.integers(0, 256, (*shape.image, 3), dtype=np.uint8))
            coarse.resize((_TOKEN_PIXELS * coarse.width, _TOKEN_PIXELS * coarse.height)).save(folder / f"{index}.jpg")
            images = [inspect_image(folder / f"{index}.jpg")]
        question = text(shape.text - 5 - 2 * len(images))  # the template adds the rest, and a reply's last token
        answer, positive, negative = (text(length - 1) for length in (shape.answer, shape.trace, shape.trace))
        examples.append(
            Example(str(index), question, answer, (), tuple(images), positives=(positive,), negatives=(negative,))
        )
    # Beta does not change the time. At 0.001, a contender could get the reasoning term wrong unnoticed.
    config = TrainConfig(
        beta=30.0,
        model=family.name,
        instruction=text(10),
        batch_size=n_examples,
        steps=1000,
        warmup_ratio=0,
        output=folder,
    )
    encoder = SequenceEncoder(family, Task.of(config))
    groups = [encoder.drawn(draw_traces(example, 0)) for example in examples]
    return Workload(family, stock and stock.requires_grad_(False), config, encoder, examples, groups)
