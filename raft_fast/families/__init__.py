"""One file for each kind of model that is packed. A class there claims its models by `model_types`."""

import importlib
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils import cached_file

from raft_fast.errors import UserError, loading
from raft_fast.families.base import Family, VisionFamily
from raft_fast.families.other import OtherFamily, OtherVisionFamily


def packed_families() -> dict[str, type[Family]]:
    """Returns {model type: family} from every file of this package. The parity test covers each."""
    families = {}
    for file in pkgutil.iter_modules(__path__, f"{__name__}."):
        for value in vars(importlib.import_module(file.name)).values():
            if isinstance(value, type) and issubclass(value, Family):
                for model_type in vars(value).get("model_types", ()):  # its own, not those that it inherits
                    families[model_type] = value
    return families


def _why_not_packed(config: Any, trust_remote_code: bool) -> str | None:
    family = packed_families().get(config.model_type)
    if family is None:
        return f"its type is {config.model_type!r}, which has no family file"
    if trust_remote_code and hasattr(config, "auto_map"):
        return "it runs code of its own"
    return family.obstacle(config)


def _sees_images(config: Any) -> bool:
    if config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return True
    return "AutoModelForImageTextToText" in getattr(config, "auto_map", {})


def _is_causal(config: Any) -> bool:
    return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(config, "auto_map")


def _has_processor(name: str) -> bool:
    for file in ("processor_config.json", "preprocessor_config.json"):
        if cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            return True
    return False


def _was_trained_as_text_model(folder: Path) -> bool:
    """Whether an adapter or a checkpoint has a text model's names. A vision model's layers lie one level deeper."""
    for file in ("adapter_model.safetensors", "weights.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(folder / file, "numpy") as weights:  # reported on loading
            names = list(weights.keys())
            return any(name.removeprefix("base_model.model.").startswith("model.layers.") for name in names)
    return False


def _loads_vision_encoder(name: str, config: Any, trained: Path | None) -> bool:
    """Some models load with or without it. It is left out if there is no processor, or if it was when `trained`."""
    if not _sees_images(config):
        return False
    if not _is_causal(config):
        return True
    if not _has_processor(name):
        return False
    return trained is None or not _was_trained_as_text_model(trained)


def family_of(name: str, config: Any, with_vision: bool, max_image_tokens: int, **options: Any) -> Family:
    """Returns the packed family of that configuration, or else one for shared rows.

    `with_vision` says whether the model is loaded with a vision encoder. `options` are `Family`'s.
    """
    if not getattr(config.get_text_config(), "is_causal", True):
        raise UserError(f"{name} is not supported: it is not causal, so it sees the tokens that it should predict")
    reason = _why_not_packed(config, options.get("trust_remote_code", False))
    if not reason:
        packed = packed_families()[config.model_type]
        if with_vision or not issubclass(packed, VisionFamily):
            return packed(name, config, max_image_tokens, **options)
        reason = "it has no processor"
    is_decoder = not config.is_encoder_decoder and getattr(config, "is_decoder", True)
    is_language_model = _is_causal(config) or _sees_images(config) or "loaded" in options
    if not (is_decoder and is_language_model):
        raise UserError(f"{name} is not supported: {config.model_type!r} is not a decoder-only language model")
    if with_vision:
        return OtherVisionFamily(name, config, max_image_tokens, why_not_packed=reason, **options)
    return OtherFamily(name, config, max_image_tokens, why_not_packed=reason, **options)


def load_family(
    name: str,
    max_image_tokens: int,
    trust_remote_code: bool = False,
    adapter: Path | None = None,
    flag: str = "--model",
    checkpoint: Path | None = None,
) -> Family:
    """Reads the model's configuration and tokenizer, but no weights. An `adapter` may bring a tokenizer of its own.

    The model is loaded as that adapter, or the `checkpoint` that a run resumes from, needs it.
    """
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise UserError(f"there is no model in {name}; if it has moved, give its folder or its Hub name as {flag}")
    with loading(f"the model {name}", f" ({flag} takes a folder or a Hub name)"):
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise UserError(f"{name} runs code of its own; if you trust it, pass --trust-remote-code") from None
    with loading(f"the tokenizer of {adapter or name}"):
        with_vision = _loads_vision_encoder(name, config, adapter or checkpoint)
        options = {"trust_remote_code": trust_remote_code, "adapter": adapter}
        return family_of(name, config, with_vision, max_image_tokens, **options)
