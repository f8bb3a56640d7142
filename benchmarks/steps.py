"""One RAFT training step, on the fast path and in the plain ways that it replaces."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig

from raft_fast.config import Sharing, TrainConfig
from raft_fast.models.family import Family
from raft_fast.models.packed_model import PackedModel
from raft_fast.packing.attention import resolve_attention
from raft_fast.packing.sequences import TokenSequence
from raft_fast.packing.tree import pack
from raft_fast.training.batch_loss import BatchLoss

SMOLLM2_135M = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
CUB_LENGTHS = {"prompt": 300, "instruction": 10, "answer": 12, "trace": 210}
RECIPE = TrainConfig()

Loss = Callable[[Sequence[TokenSequence]], Tensor]


def cub_sequences(n_examples: int) -> list[TokenSequence]:
    """Random tokens, so that different examples share nothing."""
    rng = np.random.default_rng(0)

    def draw(part: str) -> np.ndarray:
        return rng.integers(SMOLLM2_135M.vocab_size, size=CUB_LENGTHS[part])

    sequences = []
    for _ in range(n_examples):
        prompt = draw("prompt")
        instructed = np.concatenate([prompt, draw("instruction")])
        for context, part in ((prompt, "answer"), (instructed, "trace"), (instructed, "trace")):
            tokens = np.concatenate([context, draw(part)])
            sequences.append(TokenSequence(tokens, np.arange(len(tokens)), len(context), part == "trace"))
    return sequences


def random_model(device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(copy.deepcopy(SMOLLM2_135M), dtype=dtype, attn_implementation="sdpa")
    lora = LoraConfig(r=RECIPE.lora_rank, lora_alpha=RECIPE.lora_alpha, target_modules="all-linear")
    return get_peft_model(model, lora).to(device).train()


def fast(model: Any, sharing: Sharing) -> Loss:
    attention, _ = resolve_attention("auto", model.device, model.dtype)
    packed = PackedModel(model, cast(Family, None), attention, "auto")  # a family is needed only for images

    def loss(sequences: Sequence[TokenSequence]) -> Tensor:
        batch = pack(sequences, sharing).to(model.device)
        objective = BatchLoss(TrainConfig(batch_size=len(sequences) // 3))
        return objective(packed(batch), batch.cu_seqlens)[0]

    return loss


def _stock_pass(model: Any, sequences: Sequence[TokenSequence], trim_logits: bool) -> tuple[Tensor, Tensor]:
    """The summed and the mean log-probability of each reply, from one right-padded forward pass.

    Right padding needs no attention mask under causal attention, which leaves SDPA its fastest path.
    """
    rows = [torch.from_numpy(sequence.tokens) for sequence in sequences]
    tokens, labels = pad_sequence(rows, batch_first=True), pad_sequence(rows, batch_first=True, padding_value=-100)
    for row, sequence in zip(labels, sequences, strict=True):
        row[: sequence.prompt_length] = -100
    first = min(sequence.prompt_length for sequence in sequences) - 1 if trim_logits else 0
    labels = labels[:, first + 1 :].to(model.device)
    logits = model(tokens[:, :-1].to(model.device), use_cache=False, logits_to_keep=labels.shape[1]).logits
    sums = -cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(labels).sum(1)
    return sums, sums / (labels != -100).sum(1)


def _equation_10(answers: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    positive_odds, negative_odds = (means - torch.log1p(-means.exp()) for means in (positives, negatives))
    return -(answers + RECIPE.objective_beta * logsigmoid(positive_odds - negative_odds)).mean()


def separate_passes(model: Any, trim_logits: bool) -> Loss:
    def loss(sequences: Sequence[TokenSequence]) -> Tensor:
        answers, positives, negatives = (_stock_pass(model, sequences[kind::3], trim_logits) for kind in range(3))
        return _equation_10(answers[0], positives[1], negatives[1])

    return loss


def padded_batch(model: Any, trim_logits: bool) -> Loss:
    def loss(sequences: Sequence[TokenSequence]) -> Tensor:
        sums, means = _stock_pass(model, sequences, trim_logits)
        return _equation_10(sums[0::3], means[1::3], means[2::3])

    return loss


def training_step(model: Any, loss_of: Loss, sequences: Sequence[TokenSequence]) -> Callable[[], tuple[float, float]]:
    """Forward, backward, clipping and AdamW. The step returns its loss and gradient norm, and so waits for a GPU."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RECIPE.lr)

    def step() -> tuple[float, float]:
        loss = loss_of(sequences)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, RECIPE.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), norm.item()

    return step
