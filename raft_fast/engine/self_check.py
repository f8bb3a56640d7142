"""Before the first step, holds the fast path to the model's own passes, on the real device.

Gradients are compared on two layers of the real width with random weights: a new adapter is zero and would hide a
fault, and a sharded model allows no backward pass outside a step. The real weights then get a forward pass.
"""

import copy
import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import PackedBatch, load_pixels, pack, packed_length
from raft_fast.config import ModelConfig, Quantize, Sharing, TuningConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.shared_check import TOLERANCES
from raft_fast.errors import UserError, loading
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.fast_path import Kernels
from raft_fast.model.load import adapt, random_model, resolve_precision
from raft_fast.model.packed import PackedModel
from raft_fast.model.quantization import dequantized, is_quantized, quantize_like_loaded
from raft_fast.objectives import Scores

logger = logging.getLogger(__name__)

_PROMPT, _REPLIES, _WINDOW = 70, (5, 66, 9), 48  # a path crosses FlashAttention's block of 128
# A matrix's gradient may err by so many times the stock passes' own error in this precision, and this much more.
_TIMES_STOCK, _SLACK = 3.0, 5e-3
_TIMED_RUNS = 5
_SAME_ROW = 0.999  # a cosine. To its nearest row, <|im_end|> has 0.9999 in SmolLM2-135M, and 0.991 in its Instruct


def refusal(finding: str, kernels: Kernels, sharing: Sharing, dtype: torch.dtype) -> UserError:
    """Returns the error for a failed check, with the flags that lead to a plainer path."""
    untried = {
        "--attention sdpa": kernels.attention != "sdpa",
        "--layer-kernels stock": kernels.layers in ("triton", "liger"),
        "--no-compile": kernels.layers == "compiled",
        "--loss-backend torch": kernels.loss != "torch",
        "--sharing none": sharing != "none",
        "--precision float32": dtype != torch.float32,
    }
    ways_out = ", ".join(flag for flag, helps in untried.items() if helps)
    advice = f"Try, one at a time: {ways_out}. " if ways_out else ""
    return UserError(f"{finding}. {advice}To go on in spite of it, pass --no-startup-check.")


def _tuning(config: ModelConfig, has_images: bool) -> TuningConfig:
    """Returns what the run trains, since that decides the kernels' path; for an evaluation, the default adapter."""
    tuning = TuningConfig().model_dump() | config.model_dump(include=set(TuningConfig.model_fields))
    if config.adapter:
        with loading(f"the adapter {config.adapter}"):
            saved = vars(PeftConfig.from_pretrained(str(config.adapter)))
        tuning |= {"lora_rank": saved.get("r", 4), "lora_dropout": saved.get("lora_dropout", 0), "lora_targets": ()}
    tuning["lora_dropout"] = min(tuning["lora_dropout"], 1e-30)  # it takes its path, but drops nothing
    return TuningConfig.model_validate(tuning | {"train_vision": tuning["train_vision"] and has_images})


def _two_layers(
    family: Family, tuning: TuningConfig, dtype: torch.dtype, device: torch.device, quantize: Quantize
) -> Any:
    shallow = copy.deepcopy(family.config)
    text, vision = shallow.get_text_config(), getattr(shallow, "vision_config", None)
    text.num_hidden_layers = min(text.num_hidden_layers, 2)
    if getattr(text, "layer_types", None):
        text.layer_types = [text.layer_types[0], text.layer_types[-1]][: text.num_hidden_layers]
    if getattr(text, "sliding_window", None):
        text.sliding_window = _WINDOW
    if vision:
        setattr(vision, "depth" if hasattr(vision, "depth") else "num_hidden_layers", 2)
        # The second block stands for those that differ: with attention over the whole image, or with DeepStack.
        vars(vision).update({name: [1] for name in vars(vision) if name.endswith("_indexes")})
    torch.manual_seed(0)
    model = adapt(quantize_like_loaded(random_model(family, shallow, dtype, device), quantize, family), None, tuning)
    model.get_input_embeddings().requires_grad_(False)  # no kernel of ours touches them, and they are large
    for name, value in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(value, std=0.2 * tuning.lora_rank**0.5 / tuning.lora_alpha)
    return model.train()


def _probe(encoder: SequenceEncoder, examples: Sequence[Example]) -> list[TokenSequence]:
    """Returns y, z+ and z- of random tokens, after the first image of the data, if there is one."""
    images = next((example.images[:1] for example in examples if example.images), ())
    start, family = encoder.prompt(Example("", "?", "", images=images)), encoder.family
    rng, vocabulary = np.random.default_rng(0), family.text_config.vocab_size
    prompt, *replies = (rng.integers(vocabulary // 4, vocabulary // 2, length) for length in (_PROMPT, *_REPLIES))
    rows = [np.concatenate([start.tokens, prompt, reply]) for reply in replies]
    positions = [family.positions(len(row), images, start.image_slots) for row in rows]
    return [
        TokenSequence(row, positions[index], len(start.tokens) + _PROMPT, index > 0, images, start.image_slots)
        for index, row in enumerate(rows)
    ]


def _first_sequences(encoder: SequenceEncoder, rows: Sequence[Example], sharing: Sharing, room: int) -> list[Any]:
    sequences: list[TokenSequence] = []
    for drawn in (encoder.drawn(draw_traces(row, seed=0)) for row in rows):
        if (room := room - packed_length(drawn, sharing)) < 0 and sequences:
            break
        sequences += drawn
    return sequences


class Trial:
    """Two random layers, and with images two blocks of the tower, on which kernels are checked and timed."""

    def __init__(
        self, encoder: SequenceEncoder, rows: Sequence[Example], config: ModelConfig, device: torch.device, timed: int
    ) -> None:
        """Kernels are timed on the first examples, up to `timed` tokens, unless that is 0."""
        self.sharing, self.dtype = config.sharing, resolve_precision(config.precision, device)
        self._family, self._device, self._sequences = encoder.family, device, _probe(encoder, rows)
        self._probe, self.batch, self._findings = self._packed(self._sequences), None, dict[Kernels, str]()
        tuning = _tuning(config, has_images=bool(self._probe.images))
        if timed:
            self.batch = batch = self._packed(_first_sequences(encoder, rows, self.sharing, timed))
            size = len(batch.tokens).bit_length(), len(batch.targets).bit_length(), bool(batch.images)
            self.workload = (
                self._family.config.to_dict(),
                self.dtype,
                config.quantize,
                tuning,
                size,
            )  # timings vary by these
        self._model = _two_layers(self._family, tuning, self.dtype, device, config.quantize)
        is_exact = self.dtype == torch.float32 and not is_quantized(config.quantize, self._family)
        self._exact = self._stock_results(self._model if is_exact else dequantized(self._model))
        self._stock_errors = self._errors(self._exact if is_exact else self._stock_results(self._model))

    def _packed(self, sequences: Sequence[TokenSequence]) -> PackedBatch:
        batch = pack(sequences, self.sharing)
        pixels = load_pixels(self._family, batch.images) if isinstance(self._family, VisionFamily) else None
        return replace(batch, pixels=pixels).to(self._device)

    def _results(self, model: PackedModel, logprobs: Tensor, is_fused: bool) -> list[Tensor]:
        """Returns the log-probabilities, and the weights' gradients of a loss that takes them through Eq. 9 too."""
        scores = Scores(logprobs, self._probe.cu_seqlens, logprobs.new_zeros(1, 3), model.kernels.loss)
        reasoning = scores.fused_reasoning_losses("log_odds") if is_fused else scores.bradley_terry(scores.log_odds)
        loss = logprobs @ torch.linspace(-1, 2, len(logprobs), device=self._device) + len(logprobs) * reasoning.sum()
        # Not the biases: a key's has no gradient but rounding errors.
        weights = [value for name, value in model.named_parameters() if value.requires_grad and "bias" not in name]
        return [logprobs.detach(), *torch.autograd.grad(loss, weights)]

    def _stock_results(self, adapted: Any) -> list[Tensor]:
        model = PackedModel(adapted, self._family, Kernels())
        with model.patches:
            logprobs = torch.cat([model.stock_logprobs(sequence, self._device) for sequence in self._sequences])
        return self._results(model, logprobs, is_fused=False)

    def _errors(self, results: list[Tensor]) -> Tensor:
        errors = [(ours - truth).norm() / truth.norm() for ours, truth in zip(results, self._exact, strict=True)]
        return torch.stack(errors).nan_to_num(torch.inf, torch.inf)

    def check(self, kernels: Kernels) -> str:
        """Returns how far those kernels' results lie from the float32 ones. Raises a UserError if that is too far."""
        if kernels in self._findings:
            return self._findings[kernels]
        model = PackedModel(self._model, self._family, kernels)
        with model.patches:
            errors = self._errors(self._results(model, model(self._probe), is_fused=True))
        ours, theirs = errors.max(), self._stock_errors.max()
        finding = f"gradients differ from the float32 ones by {ours:.1e} at most, and the model's own by {theirs:.1e}"
        if (errors > _TIMES_STOCK * self._stock_errors + _SLACK).any():
            raise UserError(f"its {finding}")
        scope = "two random layers and an image" if self._probe.images else "two random layers"
        return self._findings.setdefault(kernels, f"on {scope}, the {finding}")

    def milliseconds(self, kernels: Kernels) -> float:
        """Returns the median time of a forward and backward pass, after one that compiles and tunes."""
        model, times = PackedModel(self._model, self._family, kernels), []
        trained = [value for value in model.parameters() if value.requires_grad]
        with model.patches:
            for _ in range(1 + _TIMED_RUNS):
                started = time.perf_counter()
                torch.autograd.grad(model(self.batch).sum(), trained, allow_unused=True)
                self._probe.targets[:1].cpu()  # waits for a GPU
                times.append(time.perf_counter() - started)
        return 1e3 * statistics.median(times[1:])


@torch.no_grad()
def warn_of_untrained_stop_token(engine: Engine, stop_token: int) -> None:
    """A base model's unused tokens have one and the same row in the head, and LoRA cannot tell them apart."""
    if type(head := engine.model.stock.get_output_embeddings()) is not torch.nn.Linear:
        return
    weight: Any = head.weight
    weight = next(engine.zero.whole([weight])) if engine.zero and engine.plan.is_sharded else weight
    norms = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
    row = weight[stop_token].float()
    cosines = torch.cat([part.float() @ row for part in weight.split(8192)]) / (norms * norms[stop_token])
    if (cosines > _SAME_ROW).sum() > 1 or norms[stop_token] < 1e-3 * norms.median():
        logger.warning(
            "warning: this model was never trained on its end-of-turn token %r, and LoRA cannot teach it to stop. "
            "Use its instruction-tuned version, a --chat-template that ends a turn with its end-of-text token, "
            "or --full-fine-tuning",
            engine.model.family.tokenizer.decode(stop_token),
        )


@torch.no_grad()
def check_real_weights(engine: Engine, encoder: SequenceEncoder, examples: Sequence[Example]) -> None:
    """Compares one example's log-probabilities: the first of those that use the most of the path, on every rank."""
    example = max(examples, key=lambda example: (bool(example.images), example.has_pair))
    sequences = encoder.drawn(draw_traces(example, seed=0))
    [(_, fast)] = engine.forward_each([pack(sequences, engine.sharing)])
    scored = [sequence for sequence in sequences if len(sequence.reply)]
    assert isinstance(engine.model, PackedModel)
    plain = torch.cat([engine.model.stock_logprobs(sequence, engine.ranks.device) for sequence in scored])

    differences = (fast - plain).abs().nan_to_num(torch.inf, torch.inf)
    mean, largest = engine.ranks.max(torch.stack([differences.mean(), differences.max()])).tolist()
    summary = f"{mean:.1e} nats a token on average and {largest:.1e} at most, over the {len(fast)} of {example.source}"
    mean_limit, largest_limit = TOLERANCES[engine.dtype]
    if mean > mean_limit or largest > largest_limit:
        finding = f"the fast path differs from the model's own forward pass by {summary}"
        limits = f"(the limits are {mean_limit} and {largest_limit})"
        raise refusal(f"{finding} {limits}", engine.model.kernels, engine.sharing, engine.dtype)
    logger.info("check passed: the fast path differs from the model's own forward pass by %s", summary)
