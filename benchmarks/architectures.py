"""Tries every causal and image-text architecture in transformers: `python -m benchmarks.architectures [TYPE ...]`.

Each is built tiny, with random weights and a LoRA adapter. A step's gradients and a batch's generated replies are then
held to the model's own, one sequence at a time, in float32.
"""

import argparse
import json
import logging
import multiprocessing
import tempfile
import warnings
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from raft_fast.config import TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.engine.start import start_on_loaded
from raft_fast.errors import UserError, error_line
from raft_fast.model.load import adapt
from raft_fast.objectives import Scores, batch_loss
from raft_fast.store.files import write_whole
from raft_fast.trainer.trainer import RAFTCollator
from reference import tiny
from reference.loss import relative_error
from reference.shrinking import shrunken_model
from reference.trainer import PlainRaft

_KINDS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForCausalLM),
    "image-text": (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, hf.AutoModelForImageTextToText),
}
_BETA, _LIMIT, _SECONDS, _NEW_TOKENS = 30.0, 1e-4, 120, 3
_NOT_BUILT = "not tried: these rules build no tiny model that runs"
Outcome = tuple[str, str]  # and its detail


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def _gradient(loss: torch.Tensor, model: Any) -> torch.Tensor:
    trained = [value for value in model.parameters() if value.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, materialize_grads=True)])


def _compare(plain: Any, data: Path) -> Outcome:
    logging.getLogger("raft_fast").addHandler(log := _Warnings())
    collator = RAFTCollator(plain.model, plain.processor, beta=_BETA, max_image_tokens=10**5)
    plain.model = model = adapt(plain.model, None, TrainConfig()).eval()
    for name, value in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(value, std=0.02)
    rows = read_examples(data)
    engine = start_on_loaded(model, collator.config, collator.encoder, rows)
    collator.packer = engine.model.packer
    config = collator.config.model_copy(update={"batch_size": len(rows)})
    batch = collator(rows)["packed"]
    with engine.model.patches.applied():
        scores = Scores(engine.model(batch), batch.cu_seqlens, torch.zeros(len(rows), 3))
        ours = _gradient(batch_loss(scores, config, 0)[0], model)
    sft, reasoning, _ = plain.terms()
    if not (error := float(relative_error(ours, _gradient(sft + _BETA * reasoning, model)))) <= _LIMIT:
        return "differs", f"gradients by {error:.1e}. {' '.join(log.lines)}"
    fallbacks = " ".join(line for line in log.lines if "falling back" in line)
    try:
        replies = [plain.generate(row, row["question"], _NEW_TOKENS)[0] for row in plain.rows]
    except Exception as error:
        return "trains, but its own generation fails", error_line(error)
    with engine.model.patches.applied():
        decoding = collator.encoder.decoding(_NEW_TOKENS)
        generated = engine.generate([collator.encoder.prompt(row) for row in rows], decoding, None)
    if replies != [each.text for each in generated]:
        return "differs", f"in its replies. {fallbacks}"
    path = "shared rows" if engine.model.family.why_not_packed else "packed"
    return (f"agrees, {path}, with a fallback", fallbacks) if fallbacks else (f"agrees, {path}", "")


def _built(kind: str, model_type: str, with_images: bool, is_wide: bool, data: Path) -> Any:
    plain = PlainRaft.on(*shrunken_model(model_type, _KINDS[kind][1], with_images, is_wide), data)
    with torch.no_grad():
        is_finite = plain.terms()[0].isfinite()
    if not is_finite:
        raise ValueError("its own loss is not finite")
    return plain


def attempt(kind: str, model_type: str) -> Outcome:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        causes = []
        for with_images, is_wide in product([True, False] if kind == "image-text" else [False], [False, True]):
            data = tiny.write_rows(Path(folder), tiny.rows([["a.png"], ["c.png"]] if with_images else [[], []]))
            try:
                if hf.AutoConfig.for_model(model_type).is_encoder_decoder:
                    return "refused", "it is an encoder-decoder"
                plain = _built(kind, model_type, with_images, is_wide, data)
                break
            except Exception as error:
                causes.append(error_line(error))
        else:
            return _NOT_BUILT, causes[0]
        try:
            outcome, detail = _compare(plain, data)
        except Exception as error:
            outcome, detail = "refused" if isinstance(error, UserError) else "fails", error_line(error)
    if kind == "image-text" and not with_images and outcome.startswith("agrees"):
        return "agrees on text; these rules build no processor that fits it", f"{detail} {causes[0]}"
    return outcome, detail


def _page(results: dict[str, dict[str, Outcome]]) -> str:
    page = f"# Architectures\n\ntransformers {hf.__version__}, on a CPU.\n"
    for kind, outcomes in results.items():
        page += f"\n## {len(outcomes)} {kind}\n\n| Outcome | Count | Types |\n| --- | --- | --- |\n"
        for outcome, count in sorted(Counter(outcome for outcome, _ in outcomes.values()).items()):
            names = ", ".join(name for name, (own, _) in outcomes.items() if own == outcome)
            page += f"| {outcome} | {count} | {names} |\n"
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="the model types to try again; by default all that have no result")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(logging.CRITICAL)
    path = options.results / "architectures.json"
    results = json.loads(path.read_bytes()) if path.exists() else {kind: {} for kind in _KINDS}
    attempt("causal", "gpt2")  # so that the forked processes find everything imported
    for kind, (names, _) in _KINDS.items():
        for name in (name for name in names if (name in options.types if options.types else name not in results[kind])):
            with multiprocessing.get_context("fork").Pool(1) as process:  # one that hangs or dies does so alone
                try:
                    outcome, detail = process.apply_async(attempt, (kind, name)).get(_SECONDS)
                except multiprocessing.TimeoutError:
                    outcome, detail = "no result in time", ""
            results[kind][name] = outcome, detail[:240].strip()
            print(f"{kind} {name}: {outcome}. {detail[:240]}", flush=True)
            write_whole(path, f"{json.dumps(results, indent=0)}\n".encode())
    write_whole(path.with_suffix(".md"), _page(results).encode())


if __name__ == "__main__":
    main()
