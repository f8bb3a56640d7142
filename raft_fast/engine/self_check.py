"""Before the first step, compares the fast path with the model's own passes, on the real device.

Gradients are compared on two layers of the real width with random weights: a new adapter is zero and would hide a
fault, and a sharded model allows no backward pass outside a step. The real weights then get a forward pass.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import Packer, pack
from raft_fast.config import ModelConfig, Quantize, Sharing, TuningConfig
from raft_fast.engine.engine import Engine
from raft_fast.errors import UserError, loading
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.fast_path import Kernels
from raft_fast.model.frozen import dequantized, fp8_weights, keep_transposes, tolerance_of
from raft_fast.model.load import adapt, random_model, resolve_precision
from raft_fast.model.packed import PackedModel
from raft_fast.model.quantization import is_quantized, quantize_like_loaded
from raft_fast.objectives import Scores
from raft_kernels.frozen import FP8Weight

logger = logging.getLogger(__name__)

_PROMPT_TOKENS = 70
_REPLY_TOKENS = 5, 66, 9  # of y, z+ and z-. The longest path crosses FlashAttention's block of 128
_WINDOW = 48
_VOCABULARY = 8192  # the real one would take several times the memory of the two layers
# A matrix's gradient may err by so many times the stock passes' own error in this precision, plus the slack.
_TIMES_STOCK = 3.0
_TIMES_STOCK_IN_FP8 = 2.0  # whose own error is large
_SLACK = 5e-3
_FP8_ROWS = 48
_MOST_PRODUCT_ERROR = 0.02  # of an FP8 product's row: several times the rounding of its sum to bf16
_NEAR_A_TIE = 2**-8  # relative to the value. Ada rounds through float16, and may then take the other neighbour
# Scored as well as the example's own replies, which may be too short for their mean error to be meaningful.
_REPLY = (
    "There are two ways to read this question. The first is the simpler one, and it agrees with all that we have been "
    "told, so I will go through it step by step and then give the answer."
)
_MOST_REPLY_TOKENS = 256  # the model's own pass builds the logits of each
_SAME_ROW = 0.999  # a cosine. To its nearest row, <|im_end|> has 0.9999 in SmolLM2-135M, and 0.991 in its Instruct


def refusal(finding: str, kernels: Kernels, sharing: Sharing, dtype: torch.dtype, quantize: str = "none") -> UserError:
    """Returns the error for a failed check, with the flags that lead to a plainer path."""
    flags = []
    if kernels.attention != "sdpa":
        flags.append("--attention sdpa")
    if kernels.layers != "stock":
        flags.append("--no-compile" if kernels.layers == "compiled" else "--layer-kernels stock")
    if kernels.loss != "torch":
        flags.append("--loss-backend torch")
    if sharing != "none":
        flags.append("--sharing none")
    if quantize == "fp8":
        flags.append("--quantize none")
    elif dtype != torch.float32:
        flags.append("--precision float32")
    advice = f"Try, one at a time: {', '.join(flags)}. " if flags else ""
    return UserError(f"{finding}. {advice}To go on in spite of it, pass --no-startup-check.")


def _tuning(config: ModelConfig, has_images: bool) -> TuningConfig:
    """Returns what the run trains, since that decides which code runs. An evaluation gets the default adapter."""
    tuning = TuningConfig().model_dump() | config.model_dump(include=set(TuningConfig.model_fields))
    if config.adapter:
        with loading(f"the adapter {config.adapter}"):
            saved = vars(PeftConfig.from_pretrained(str(config.adapter)))
        tuning["lora_rank"] = saved.get("r", 4)
        tuning["lora_dropout"] = saved.get("lora_dropout", 0)
        tuning["lora_targets"] = ()
    # Runs the dropout code with a rate too small to drop anything.
    tuning["lora_dropout"] = min(tuning["lora_dropout"], 1e-30)
    tuning["train_vision"] = tuning["train_vision"] and has_images
    return TuningConfig.model_validate(tuning)


def _shallow_config(family: Family) -> Any:
    """Returns the model's configuration with a small vocabulary, two layers, and two blocks in any vision encoder."""
    config = copy.deepcopy(family.config)
    text = config.get_text_config()
    text.vocab_size = min(text.vocab_size, _VOCABULARY)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        setattr(text, name, None)
    text.num_hidden_layers = min(text.num_hidden_layers, 2)
    if getattr(text, "layer_types", None):
        text.layer_types = [text.layer_types[0], text.layer_types[-1]][: text.num_hidden_layers]
    if getattr(text, "sliding_window", None):
        text.sliding_window = _WINDOW
    vision = getattr(config, "vision_config", None)
    if vision:
        setattr(vision, "depth" if hasattr(vision, "depth") else "num_hidden_layers", 2)
        # The second block stands for those that differ: with attention over the whole image, or with DeepStack.
        for name in list(vars(vision)):
            if name.endswith("_indexes"):
                vars(vision)[name] = [1]
    return config


@torch.no_grad()
def _vary_constants(decoder: Any) -> None:
    """A new model's biases are 0 and its norms' weights 1, so a kernel that ignored them would pass."""
    for value in decoder.parameters():
        if value.ndim == 1:
            value.add_(torch.randn_like(value), alpha=0.1)


def _wrap_tokens(embedding: Any, arguments: tuple[Tensor]) -> Tensor:
    """A forward pre-hook that brings the prompt's special tokens within the small vocabulary."""
    return arguments[0] % embedding.num_embeddings


def _two_layers(
    family: Family, tuning: TuningConfig, dtype: torch.dtype, device: torch.device, quantize: Quantize
) -> Any:
    """Returns a shallow model with random weights, and a random adapter."""
    torch.manual_seed(0)
    stock = random_model(family, _shallow_config(family), dtype, device)
    stock.get_input_embeddings().register_forward_pre_hook(_wrap_tokens)
    _vary_constants(stock.get_decoder())
    stock = quantize_like_loaded(stock, quantize, family)
    keep_transposes(stock, True)
    model = adapt(stock, None, tuning)
    model.get_input_embeddings().requires_grad_(False)  # no kernel of ours touches them
    for name, value in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(value, std=0.2 * tuning.lora_rank**0.5 / tuning.lora_alpha)
    return model.train()


def _probe_sequences(encoder: SequenceEncoder, examples: Sequence[Example]) -> list[TokenSequence]:
    """Returns y, z+ and z- of random tokens, after the first image of the data, if there is one."""
    family = encoder.family
    images = next((example.images[:1] for example in examples if example.images), ())
    start = encoder.prompt(Example("", "?", "", images=images))
    vocabulary = min(family.text_config.vocab_size, _VOCABULARY)
    random_tokens = partial(np.random.default_rng(0).integers, vocabulary // 4, vocabulary // 2)
    prompt = np.concatenate([start.tokens, random_tokens(_PROMPT_TOKENS)])
    sequences = []
    for index, length in enumerate(_REPLY_TOKENS):
        tokens = np.concatenate([prompt, random_tokens(length)])
        positions = family.positions(len(tokens), images, start.image_slots)
        sequences.append(TokenSequence(tokens, positions, len(prompt), index > 0, images, start.image_slots))
    return sequences


def _rounded_rows(weight: FP8Weight, x: Tensor) -> Tensor:
    """Quantises `x` with the weight's kernel, and returns it in float32. Raises if it is not rounded to nearest."""
    rows = weight.quantize_rows(x)
    values = rows.values.float() * rows.scales
    scales = x.float().abs().amax(1, keepdim=True) / 448
    nearest = (x / scales).to(torch.float8_e4m3fn).float() * scales
    allowed = (nearest - x).abs() + _NEAR_A_TIE * x.abs()
    if ((values - x).abs() > allowed).any():
        raise UserError("it does not round each row to the nearest FP8 values")
    return values


def _check_product(actual: Tensor, expected: Tensor) -> None:
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    error = errors.nan_to_num(torch.inf).max()
    if error > _MOST_PRODUCT_ERROR:
        raise UserError(f"its FP8 products differ from a plain emulation by {error:.1e}")


@torch.no_grad()
def check_fp8_products(model: nn.Module, dtype: torch.dtype) -> None:
    """Runs each FP8 weight both ways on random rows, and raises a UserError if a row is wrong.

    The rows span six powers of ten, as the gradients of answers and traces do. A weight's gradient would hide the
    small ones.
    """
    for weight in fp8_weights(model):
        matrix = weight.values.float() * weight.scale
        sizes = torch.logspace(3, -3, _FP8_ROWS, device=matrix.device)[:, None]
        x = (sizes * torch.randn(_FP8_ROWS, matrix.shape[1], device=matrix.device)).to(dtype)
        grad = (sizes * torch.randn(_FP8_ROWS, matrix.shape[0], device=matrix.device)).to(dtype)
        bias = 0 if weight.bias is None else weight.bias
        _check_product(weight.forward(x), _rounded_rows(weight, x) @ matrix.T + bias)
        _check_product(weight.backward(grad), _rounded_rows(weight, grad) @ matrix)


class Trial:
    """Two random layers, and with images two blocks of the vision encoder, on which kernels are checked."""

    def __init__(
        self, encoder: SequenceEncoder, rows: Sequence[Example], config: ModelConfig, device: torch.device
    ) -> None:
        self.sharing = config.sharing
        self.quantize = config.quantize
        self.dtype = resolve_precision(config.precision, device)
        self._family = encoder.family
        self._device = device
        self._findings: dict[Kernels, str] = {}
        self._sequences = _probe_sequences(encoder, rows)
        vision = self._family if isinstance(self._family, VisionFamily) else None
        self._probe = Packer(self.sharing, vision)(self._sequences).to(device)
        tuning = _tuning(config, has_images=bool(self._probe.images))
        self._model = _two_layers(self._family, tuning, self.dtype, device, self.quantize)
        self._is_exact = self.dtype == torch.float32 and not is_quantized(self.quantize, self._family)
        self._exact = self._stock_results(self._model if self._is_exact else dequantized(self._model))

    @cached_property
    def _stock_errors(self) -> Tensor:
        """The stock model's own errors in this precision. It uses our FP8 products, so those get their own check."""
        check_fp8_products(self._model, self.dtype)
        return self._errors(self._exact if self._is_exact else self._stock_results(self._model))

    def _results(self, model: PackedModel, logprobs: Tensor, is_fused: bool) -> list[Tensor]:
        """Returns the log-probabilities, and each weight's gradient of a loss that also has the reasoning term."""
        scores = Scores(logprobs, self._probe.cu_seqlens, logprobs.new_zeros(1, 3), model.kernels.loss)
        if is_fused:
            reasoning = scores.fused_reasoning_losses("log_odds")
        else:
            reasoning = scores.bradley_terry(scores.log_odds)
        loss = logprobs @ torch.linspace(-1, 2, len(logprobs), device=self._device) + len(logprobs) * reasoning.sum()
        # The biases are left out: a key's bias has no gradient but rounding errors.
        weights = [value for name, value in model.named_parameters() if value.requires_grad and "bias" not in name]
        return [logprobs.detach(), *torch.autograd.grad(loss, weights)]

    def _stock_results(self, adapted: Any) -> list[Tensor]:
        model = PackedModel(adapted, self._family, Kernels())
        with model.patches:
            logprobs = torch.cat([model.stock_logprobs(sequence, self._device) for sequence in self._sequences])
        return self._results(model, logprobs, is_fused=False)

    def _errors(self, results: list[Tensor]) -> Tensor:
        """Returns each result's relative error, and infinity for one that is not finite."""
        errors = [(result - exact).norm() / exact.norm() for result, exact in zip(results, self._exact, strict=True)]
        return torch.stack(errors).nan_to_num(torch.inf, torch.inf)

    def check(self, kernels: Kernels) -> str:
        """Returns how far those kernels' results lie from the float32 ones. Raises a UserError if that is too far."""
        if kernels in self._findings:
            return self._findings[kernels]
        times = _TIMES_STOCK_IN_FP8 if self.quantize == "fp8" else _TIMES_STOCK
        limits = times * self._stock_errors + _SLACK
        model = PackedModel(self._model, self._family, kernels)
        with model.patches:
            errors = self._errors(self._results(model, model(self._probe), is_fused=True))
        finding = (
            f"gradients differ from the float32 ones by {errors.max():.1e} at most, "
            f"and the model's own by {self._stock_errors.max():.1e}"
        )
        if (errors > limits).any() or not errors.isfinite().all():
            raise UserError(f"its {finding}")
        scope = "two random layers and an image" if self._probe.images else "two random layers"
        self._findings[kernels] = f"on {scope}, the {finding}"
        return self._findings[kernels]


@torch.no_grad()
def check_stop_token(engine: Engine, stop_token: int) -> None:
    """Refuses a frozen head that cannot end a turn: a base model's unused tokens all have the same row in it."""
    head = engine.model.stock.get_output_embeddings()
    if type(head) is not nn.Linear or head.weight.requires_grad:
        return
    weight: Any = head.weight
    if engine.zero and engine.plan.is_sharded:
        [weight] = engine.zero.whole([weight])
    norms = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
    row = weight[stop_token].float()
    products = torch.cat([part.float() @ row for part in weight.split(8192)])
    cosines = products / (norms * norms[stop_token])
    has_twin = (cosines > _SAME_ROW).sum() > 1
    if has_twin or norms[stop_token] < 1e-3 * norms.median():
        spelling = engine.model.family.tokenizer.decode(stop_token)
        raise UserError(
            f"this model was never trained on its end-of-turn token {spelling!r}, and LoRA cannot teach it to stop. "
            "Use its instruction-tuned version, a --chat-template that ends a turn with its end-of-text token, "
            "or --full-fine-tuning"
        )


def _cut_short(sequence: TokenSequence) -> TokenSequence:
    end = sequence.prompt_length + _MOST_REPLY_TOKENS
    return replace(sequence, tokens=sequence.tokens[:end], positions=sequence.positions[..., :end])


@torch.no_grad()
def check_real_weights(engine: Engine, encoder: SequenceEncoder, examples: Sequence[Example]) -> None:
    """Compares one example's log-probabilities with the stock model's. It prefers one with an image and a pair."""
    model = engine.model
    assert isinstance(model, PackedModel)
    example = max(examples, key=lambda example: (bool(example.images), example.has_pair))
    sequences = encoder.drawn(draw_traces(example, seed=0)) + encoder.answers(example, [_REPLY])
    scored = [_cut_short(sequence) for sequence in sequences if len(sequence.reply)]
    [(_, fast)] = engine.forward_each([pack(scored, engine.sharing)])
    plain = torch.cat([model.stock_logprobs(sequence, engine.ranks.device) for sequence in scored])

    differences = (fast - plain).abs().nan_to_num(torch.inf, torch.inf)
    mean, largest = engine.ranks.max(torch.stack([differences.mean(), differences.max()])).tolist()
    quantize = "fp8" if fp8_weights(model) else "none"
    finding = (
        f"the fast path differs from the model's own forward pass by {mean:.1e} nats a token on average "
        f"and {largest:.1e} at most, over {len(fast)} tokens in reply to {example.source}"
    )
    mean_limit, largest_limit, _ = tolerance_of(model, engine.dtype)
    if mean > mean_limit or largest > largest_limit:
        finding += f" (the limits are {mean_limit} and {largest_limit})"
        raise refusal(finding, model.kernels, engine.sharing, engine.dtype, quantize)
    logger.info("check passed: %s", finding)
