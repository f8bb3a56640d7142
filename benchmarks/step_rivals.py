"""The other ways to take the step, on stock transformers and peft. Their batches are made ahead, at no cost to them."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, TrainingArguments

from benchmarks.measuring import DEVICE
from benchmarks.step_workloads import Workload
from benchmarks.trl_datasets import datasets_for_trl
from raft_fast import RAFTTrainer
from raft_fast.batch.images import load_image
from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import pack
from raft_fast.model.attention import tree_attention
from raft_fast.model.fast_path import FAST_PATHS, register_vision_attention
from raft_fast.model.load import adapt
from raft_fast.patches import Patches
from raft_kernels.backends import why_no_triton

Step = Callable[[], tuple[float, float]]  # gives its loss and gradient norm
Loss = Callable[[], Tensor]  # of one micro-batch: the mean over its examples
Batching = Callable[[Sequence[int]], Loss]  # takes the micro-batch's examples
Rival = Callable[[Workload, Any], Batching]


class Fit(NamedTuple):
    """How a rival's user might set it up."""

    examples: int = 1  # in a micro-batch
    checkpointing: bool = False
    in_float32: bool = False  # in place of our precision
    attention: str = "sdpa"  # the language model's

    def describe(self, dtype: torch.dtype) -> str:
        if DEVICE.type == "cuda":
            return f"{self.examples} at once" + ", checkpointed" * self.checkpointing
        precision = "float32" if self.in_float32 else str(dtype).removeprefix("torch.")
        return f"{precision} and {self.attention}"


_MOST_EAGER_TOKENS = 1024  # of a sequence. Beyond it, the scores that eager attention keeps outgrow the memory


def fits(work: Workload) -> list[Fit]:
    """Returns the set-ups to try. On a GPU the first that memory allows competes, and on a CPU the fastest."""
    if DEVICE.type == "cuda":
        largest_first = [Fit(16), Fit(8), Fit(4), Fit(2), Fit(1), Fit(4, checkpointing=True)]
        return [fit for fit in largest_first if fit.examples <= len(work.examples)]
    if work.stock.dtype == torch.float32:
        return [Fit()]
    found = [Fit(), Fit(in_float32=True)]
    if max(len(sequence.tokens) for sequence in work.groups[0]) <= _MOST_EAGER_TOKENS:
        found.append(Fit(attention="eager"))
    return found


def _attention(work: Workload) -> str:
    """Returns the best attention that a library offers. The blocks are our own."""
    paths = {name: path for name, path in FAST_PATHS["attention"].items() if name != "blocks"}
    return next(name for name in paths if not paths[name].why_unavailable(work.family, work.stock.dtype, DEVICE, False))


def equation_10(answers: Tensor, positives: Tensor, negatives: Tensor, beta: float) -> Tensor:
    """From the answers' summed and the traces' mean log-probabilities."""
    positive_odds, negative_odds = (means - torch.log1p(-means.exp()) for means in (positives, negatives))
    return -(answers + beta * logsigmoid(positive_odds - negative_odds)).mean()


def _padded(work: Workload, sequences: Sequence[TokenSequence]) -> tuple[dict[str, Tensor], Tensor]:
    """The model's inputs and the labels. Padded on the right they need no mask, which leaves SDPA its fastest path."""
    rows = [torch.from_numpy(sequence.tokens) for sequence in sequences]
    tokens, labels = (pad_sequence(rows, batch_first=True, padding_value=value).to(DEVICE) for value in (0, -100))
    for row, sequence in zip(labels, sequences, strict=True):
        row[: sequence.prompt_length] = -100
    kinds = (tokens == work.family.processor.image_token_id).int()
    return {"input_ids": tokens, "mm_token_type_ids": kinds, **work.pixels(sequences)}, labels


def _sequences(work: Workload, members: Sequence[int], kinds: slice = slice(3)) -> list[TokenSequence]:
    return [sequence for member in members for sequence in work.groups[member][kinds]]


def padded(work: Workload, model: Any, trim_logits: bool = False, kinds: slice = slice(3)) -> Batching:
    """RAFT; or, with the answers alone, SFT."""

    def batch(members: Sequence[int]) -> Loss:
        sequences = _sequences(work, members, kinds)
        inputs, labels = _padded(work, sequences)
        labels = labels[:, min(sequence.prompt_length for sequence in sequences) if trim_logits else 1 :]
        kept, labels = labels.shape[1] + 1, torch.nn.functional.pad(labels, (0, 1), value=-100)

        def loss() -> Tensor:
            logits = model(**inputs, use_cache=False, logits_to_keep=kept).logits
            sums = (
                -cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(labels).sum(1)
            )
            if len(sequences) == len(members):
                return -sums.mean()
            means = sums / (labels != -100).sum(1)
            return equation_10(sums[0::3], means[1::3], means[2::3], work.config.objective_beta)

        return loss

    return batch


def _use_ligers_layers(decoder: Any) -> None:
    """Liger's RMSNorm, SwiGLU and RoPE in this model alone. Its own patch would change the other contenders too."""
    from liger_kernel import ops

    def norm(module: Any, x: Tensor) -> Tensor:
        return ops.LigerRMSNormFunction.apply(x, module.weight, module.variance_epsilon, 0.0, "llama", False)

    def mlp(module: Any, x: Tensor) -> Tensor:
        return module.down_proj(ops.LigerSiLUMulFunction.apply(module.gate_proj(x), module.up_proj(x)))

    def attention(module: Any, *arguments: Any, **keywords: Any) -> Any:
        with Patches() as patches:
            patches.set(sys.modules[type(module).__module__], "apply_rotary_pos_emb", ops.LigerRopeFunction.apply)
            return type(module).forward(module, *arguments, **keywords)

    decoder.norm.forward = partial(norm, decoder.norm)
    for layer in decoder.layers:
        layer.input_layernorm.forward = partial(norm, layer.input_layernorm)
        layer.post_attention_layernorm.forward = partial(norm, layer.post_attention_layernorm)
        layer.mlp.forward = partial(mlp, layer.mlp)
        layer.self_attn.forward = partial(attention, layer.self_attn)


def padded_with_liger(work: Workload, model: Any) -> Batching:
    """Its fused ORPO loss is Eq. 10's second term. Its layers are Triton kernels, so a CPU keeps the stock ones."""
    from liger_kernel.chunked_loss import LigerFusedLinearORPOLoss

    stock = model.get_base_model()
    if not why_no_triton(DEVICE):
        _use_ligers_layers(stock.get_decoder())
    orpo = LigerFusedLinearORPOLoss(
        beta=work.config.objective_beta, compute_nll_loss=False, compiled=DEVICE.type == "cuda"
    )

    def batch(members: Sequence[int]) -> Loss:
        answers, *traces = (_sequences(work, members, slice(kind, kind + 1)) for kind in range(3))
        inputs, labels = _padded(work, [*answers, *traces[0], *traces[1]])
        count, y, z = len(members), answers[0], traces[0][0]

        def loss() -> Tensor:
            hidden = stock.model(**inputs, use_cache=False).last_hidden_state
            logits = stock.lm_head(hidden[:count, y.prompt_length - 1 : len(y.tokens) - 1]).flatten(0, 1).float()
            sft = cross_entropy(logits, labels[:count, y.prompt_length : len(y.tokens)].flatten(), reduction="sum")
            of_traces = hidden[count:, z.prompt_length - 1 : -1].contiguous()
            return (
                sft / count + orpo(stock.lm_head.weight, of_traces, labels[count:, z.prompt_length :].contiguous())[0]
            )

        return loss

    return batch


def flat(work: Workload, model: Any) -> Batching:
    """No padding, one varlen attention call, and logits for the scored tokens alone."""
    stock, attention = model.get_base_model(), _attention(work)
    AttentionInterface.register("varlen", tree_attention)  # with nothing shared, that is all it is
    stock.get_decoder().config._attn_implementation = "varlen"

    def batch(members: Sequence[int]) -> Loss:
        sequences = _sequences(work, members)
        packed = pack(sequences, "none").to(DEVICE)
        inputs = {"input_ids": packed.tokens[None], "position_ids": packed.positions[:, None], **work.pixels(sequences)}
        lengths = [len(sequence.reply) for sequence in sequences]

        def loss() -> Tensor:
            options = {"use_cache": False, "packed_batch": packed, "attention_backend": attention}
            logits = stock(**inputs, **options, logits_to_keep=packed.predictor_rows).logits[0]
            sums = -torch.stack(
                [each.sum() for each in cross_entropy(logits.float(), packed.targets, reduction="none").split(lengths)]
            )
            means = sums / packed.cu_seqlens.diff()
            return equation_10(sums[0::3], means[1::3], means[2::3], work.config.objective_beta)

        return loss

    return batch


def trl_dpo(work: Workload, model: Any, reference_is_free: bool = False) -> Batching:
    """The trainer's own collator and loss. It cannot score its reference ahead when there are images."""
    datasets = datasets_for_trl()
    import trl

    def turn(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    rows = [
        {"prompt": turn("user", f"{example.question} {work.config.instruction}")}
        | {"chosen": turn("assistant", example.positives[0]), "rejected": turn("assistant", example.negatives[0])}
        | ({"images": [load_image(image.path) for image in example.images]} if example.images else {})
        for example in work.examples
    ]
    on_gpu = DEVICE.type == "cuda"
    settings = {"use_cpu": not on_gpu, "bf16": on_gpu, "gradient_checkpointing": False, "max_length": None}
    arguments = trl.DPOConfig(str(work.config.output), report_to=[], **settings)
    dataset = datasets.Dataset.from_list(rows)
    with mock.patch.object(trl.DPOTrainer, "_send_telemetry", create=True):  # a benchmark reports to nobody
        trainer = trl.DPOTrainer(model, args=arguments, train_dataset=dataset, processing_class=work.family.processor)
    trainer.precompute_ref_logps = reference_is_free or not work.examples[0].images

    def batch(members: Sequence[int]) -> Loss:
        inputs = trainer.data_collator([trainer.train_dataset[member] for member in members])
        inputs |= {f"ref_{side}_logps": torch.zeros(len(members)) for side in ("chosen", "rejected")}
        return partial(trainer.compute_loss, model, {name: value.to(DEVICE) for name, value in inputs.items()})

    return batch


def raft_trainer(work: Workload, model: Any) -> Batching:
    """Our `Trainer`, on the same terms as TRL's: its own collator and loss, with each image encoded in every step."""
    arguments = TrainingArguments(str(work.config.output), use_cpu=DEVICE.type == "cpu")
    settings = {"beta": work.config.objective_beta, "instruction": work.config.instruction}
    trainer = RAFTTrainer(model, arguments, None, work.examples, None, work.family.processor, **settings)

    def batch(members: Sequence[int]) -> Loss:
        inputs = trainer.data_collator([work.examples[member] for member in members])

        def loss() -> Tensor:
            with torch.autocast(DEVICE.type, enabled=False):  # it uses none on weights in half precision
                return trainer.compute_loss(model, inputs)

        return loss

    return batch


def rival_step(rival: Rival, work: Workload, fit: Fit) -> Step:
    """Forward, backward, clipping and AdamW, under autocast in bf16 as `Trainer` runs them."""
    stock = copy.deepcopy(work.stock).float() if fit.in_float32 else work.model()
    stock.get_decoder().config._attn_implementation = fit.attention
    work.family.patch(stock, Patches(), register_vision_attention(_attention(work)))  # the tower, as with flash-attn
    if fit.checkpointing:
        stock.gradient_checkpointing_enable({"use_reentrant": False})
    model, count = adapt(stock, None, work.config).train(), len(work.examples)
    batch = rival(work, model)
    losses = [batch(range(start, min(start + fit.examples, count))) for start in range(0, count, fit.examples)]
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=work.config.peak_lr, weight_decay=0, fused=True)

    def step() -> tuple[float, float]:
        total = torch.zeros((), device=DEVICE)
        for loss in losses:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=stock.dtype == torch.bfloat16):
                share = loss() / len(losses)
            share.backward()
            total += share.detach()
        norm = torch.nn.utils.clip_grad_norm_(trained, work.config.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return total.item(), norm.item()

    return step
