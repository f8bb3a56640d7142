"""A local teacher's tokens a second, beside transformers' `generate`: `python -m benchmarks.generation`.

The model is Qwen2.5-VL with random weights, and each row has CUB's shape: an image of 256 tokens and 44 of text.
Random weights would never stop, so a hook on the head ends the replies, after 210 tokens on average.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from benchmarks.measuring import DEVICE, DTYPE, machine, seconds
from benchmarks.step_workloads import SHAPES, SIZES, Workload, save_family, workload
from raft_fast.batch.example import Example
from raft_fast.config import Quantize
from raft_fast.model.load import cudnn_switches, random_model
from raft_fast.model.quantization import quantize_like_loaded
from raft_fast.store.files import write_whole
from raft_fast.teacher.local import LocalTeacher
from raft_fast.teacher.prompts import LocalSettings, Request

_STOCK_BATCH = 32
_WEIBULL_SHAPE = 3  # of the replies' lengths, whose standard deviation is then 36% of their mean


class Job(NamedTuple):
    rows: int
    k: int
    mean_tokens: int  # of a reply
    stock_batches: int  # are timed; each takes as long as the next


JOBS = {"7b": Job(32, 50, 210, 2), "small": Job(2, 32, 24, 1), "tiny": Job(2, 20, 8, 1)}


class Stopping:
    """Gives the stop token, at each step, the probability that makes the replies' lengths follow a Weibull law."""

    def __init__(self, model: Any, stop_token: int, mean_tokens: int) -> None:
        self._stop_token = stop_token
        self._scale = mean_tokens / math.gamma(1 + 1 / _WEIBULL_SHAPE)
        self._step = 0
        model.get_input_embeddings().register_forward_pre_hook(self._count_step)
        model.get_output_embeddings().register_forward_hook(self._set_stop_logit)

    def _count_step(self, embeddings: Any, inputs: tuple[Tensor]) -> None:
        is_prompt = inputs[0].shape[-1] > 1
        self._step = 0 if is_prompt else self._step + 1

    def _set_stop_logit(self, head: Any, inputs: Any, logits: Tensor) -> None:
        hazard = ((self._step + 1) / self._scale) ** _WEIBULL_SHAPE - (self._step / self._scale) ** _WEIBULL_SHAPE
        log_odds = math.log(math.expm1(hazard))
        logits[..., self._stop_token] = logits.logsumexp(-1) + log_odds


def _teach(teacher: LocalTeacher, examples: Sequence[Example], k: int, lengths: list[int]) -> None:
    requests = [Request(example.id, example, k, 0) for example in examples]
    teacher.answer(requests, lambda request, reply: lengths.append(reply.completion_tokens))


def _stock_batch(work: Workload, example: Example, max_tokens: int, lengths: list[int]) -> None:
    """Samples one batch of replies to a row. Its image is encoded once, and its prompt runs for each reply."""
    model = work.stock
    prompt = work.encoder.prompt(example)
    tokens = torch.from_numpy(prompt.tokens).to(DEVICE).repeat(_STOCK_BATCH, 1)
    positions = torch.from_numpy(prompt.positions).to(DEVICE)[:, None].repeat(1, _STOCK_BATCH, 1)
    with torch.no_grad():
        embeddings = model.get_input_embeddings()(tokens)
        features = work.family.encode(model, work.pixels([prompt]))
        embeddings[:, prompt.image_slots[0]] = features.to(embeddings)
    stop = work.encoder.stop_token
    replies = model.generate(
        inputs_embeds=embeddings,
        attention_mask=torch.ones_like(tokens),
        position_ids=positions,
        do_sample=True,
        top_k=0,
        max_new_tokens=max_tokens,
        eos_token_id=stop,
        pad_token_id=stop,
    )
    lengths += ((replies != stop).sum(1) + 1).clamp(max=max_tokens).tolist()


def _figures(lengths: Sequence[int], elapsed: float) -> dict[str, Any]:
    figures: dict[str, Any] = {"completions": len(lengths), "tokens": sum(lengths), "seconds": elapsed}
    figures["tokens_per_second"] = sum(lengths) / elapsed
    if DEVICE.type == "cuda":
        figures["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        torch.cuda.reset_peak_memory_stats()
    return figures


def measure(size: str, quantize: Quantize, folder: Path) -> dict[str, Any]:
    """Returns the figures of both. Each first runs a little, untimed. Both times include encoding the images."""
    job = JOBS[size]
    family = save_family(size, folder)
    torch.manual_seed(0)
    model = quantize_like_loaded(random_model(family, family.config, DTYPE, DEVICE), quantize, family).eval()
    work = workload(family, model, SHAPES["cub"], job.rows + 1, folder)
    warm_up, *examples = work.examples
    Stopping(model, work.encoder.stop_token, job.mean_tokens)
    settings = LocalSettings(teacher=str(folder))

    LocalTeacher(settings.model_copy(update={"max_tokens": 4}), model).answer(
        [Request("", warm_up, 2, 0)], lambda *_: None
    )
    lengths: list[int] = []
    elapsed = seconds(partial(_teach, LocalTeacher(settings, model), examples, job.k, lengths))
    ours = _figures(lengths, elapsed)

    lengths = []
    elapsed = 0.0
    with cudnn_switches():
        _stock_batch(work, warm_up, 4, [])
        for example in examples[: job.stock_batches]:
            elapsed += seconds(partial(_stock_batch, work, example, settings.max_tokens, lengths))
    stock = _figures(lengths, elapsed)
    return {"size": size, "quantize": quantize, **job._asdict(), "raft_fast": ours, "stock": stock, **machine()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7b" if DEVICE.type == "cuda" else "small")
    parser.add_argument("--quantize", choices=get_args(Quantize), default="none")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = measure(options.size, options.quantize, Path(folder))
    path = options.results / f"generation-{options.size}-{options.quantize}.json"
    write_whole(path, f"{json.dumps(results, indent=2)}\n".encode())
    ours = results["raft_fast"]["tokens_per_second"]
    stock = results["stock"]["tokens_per_second"]
    print(f"a local teacher at k = {results['k']}: {ours:,.0f} tokens/s")
    print(f"transformers' generate at a batch of {_STOCK_BATCH}: {stock:,.0f} tokens/s")
    print(f"{ours / stock:.1f} times as fast, on {results['hardware']}; saved {path}")


if __name__ == "__main__":
    main()
