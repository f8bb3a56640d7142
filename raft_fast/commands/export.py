"""`raft-fast export`: merges an adapter into a model that plain transformers loads."""

import logging
from pathlib import Path
from typing import Any, Literal

from raft_fast.config import ModelConfig, Settings
from raft_fast.data.formats import read_text
from raft_fast.errors import UserError
from raft_fast.files import appearing_whole, check_writable
from raft_fast.recipes import check_adapter, settings_as_trained

logger = logging.getLogger(__name__)


class ExportConfig(Settings):
    """Merge an adapter into its model, as a folder that plain transformers loads."""

    adapter: Path
    """The adapter's folder."""
    output: Path
    """A new or empty folder."""
    model: str | None = None
    """The base model, if it is not where the adapter says."""
    chat_template: Path | None = None
    """A Jinja file to save in place of the adapter's, or the model's, own chat template."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the saved weights. The smaller ones round off part of what the adapter changed; the log says how much."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""


def _rounding_error(adapted: Any, dtype: Any) -> float:
    """Returns what saving in `dtype` adds to the adapter's change to the weights, relative to that change."""
    from peft.tuners.lora import Linear

    error = change = 0.0
    for layer in adapted.modules():
        if isinstance(layer, Linear):
            delta = layer.get_delta_weight("default")
            merged = layer.weight + delta
            error += (merged.to(dtype) - merged).square().sum().item()
            change += delta.square().sum().item()
    return (error / change) ** 0.5 if change else 0.0


def _untie_if_adapted(model: Any) -> None:
    """An adapter may change the head and not the embeddings, or the reverse. They can then share no weight."""
    import torch

    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if not (isinstance(head, torch.nn.Linear) and isinstance(embeddings, torch.nn.Embedding)):
        head = getattr(head, "base_layer", None) or getattr(head, "original_module", head)
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def export(config: ExportConfig) -> None:
    check_writable("--output", config.output)
    if config.output.exists() and any(config.output.iterdir()):
        raise UserError(f"{config.output} is not empty; choose another --output")
    check_adapter(config.adapter)
    settings: dict[str, Any] = settings_as_trained(config.adapter) | ({"model": config.model} if config.model else {})
    if "model" not in settings:
        raise UserError(f"{config.adapter} does not name its base model; pass --model")

    import torch

    from raft_fast.batch.tokenize import ChatFormat
    from raft_fast.families import load_family
    from raft_fast.model.generate import plain_generation_config
    from raft_fast.model.load import adapt, load_stock_model

    max_image_tokens = settings.get("max_image_tokens", ModelConfig().max_image_tokens)
    family = load_family(settings["model"], max_image_tokens, config.trust_remote_code, config.adapter)
    family.refuse_if_quantised("export")
    if settings.get("quantize", "none") != "none":
        logger.info(
            "the adapter was trained on %s weights, and is merged into the original ones, so its answers may differ a "
            "little; `raft-fast eval --quantize none` measures them",
            settings["quantize"],
        )
    if config.chat_template:
        family.use_chat_template(read_text(config.chat_template))
    chat = ChatFormat(family.tokenizer, family.processor, needs_template=not family.why_not_packed)
    dtype = getattr(torch, config.precision)
    adapted = adapt(load_stock_model(family, torch.float32), config.adapter)
    if dtype != torch.float32:
        error = _rounding_error(adapted, dtype)
        logger.info("rounding to %s errs by %.0f%% of the adapter's change", dtype, 100 * error)
    _untie_if_adapted(adapted.get_base_model())
    merged = adapted.merge_and_unload().to(dtype)
    merged.generation_config = plain_generation_config(merged, chat.stop_token)  # so that it answers as in `eval`
    processor = family.processor or family.tokenizer
    processor.chat_template = chat.template
    with appearing_whole(config.output.resolve()) as partial:
        merged.save_pretrained(partial)
        processor.save_pretrained(partial)
    logger.info("saved the merged model in %s", config.output)
    if dtype == torch.float32:
        logger.info("vLLM and SGLang round float32 weights unless given --dtype float32; or serve the adapter unmerged")
