"""The settings of `eval`, and what is stored of them with a result."""

from pathlib import Path
from typing import Annotated, Any

from raft_fast import judge
from raft_fast.config import Affects, DataConfig, DataPaths, Execution, GenerationConfig, InferenceConfig, ModelConfig
from raft_fast.errors import UserError
from raft_fast.store import fingerprints
from raft_fast.store.files import checksum
from raft_fast.store.fingerprints import Fingerprint, digest
from raft_fast.store.recipes import portable_settings
from raft_fast.teacher.connection import public_address
from raft_fast.teacher.prompts import ConnectionSettings

_LOCAL_ONLY = (
    *Execution.model_fields,
    *("chat_template", "sharing", "precision", "quantize", "shard", "generation_batch_size", "generate"),
)


class EvalConfig(ConnectionSettings, InferenceConfig, GenerationConfig, DataConfig):
    """Evaluate a model: alone, with an adapter, or behind a server.

    An adapter brings its model and --quantize. It, an export or a fully tuned model brings its task and --reasoning.
    With --base-url, --model is the model's name on the server, and --adapter gives only the task.
    """

    affects = Affects.NOTHING

    data: Annotated[DataPaths, Affects.ROWS]
    """The rows: files, folders of image classes or Hub names."""
    output: Path
    """The folder for metrics.json and predictions.jsonl. After a kill, the same command resumes."""
    overwrite: bool = False
    """Replace an evaluation that is already in that folder."""
    reasoning: Annotated[bool, Affects.MODEL] = False
    """Ask with the instruction, and take the answer from the end of the reasoning."""


def check_source(config: EvalConfig) -> None:
    """Refuses a server's flags for a local model, and the reverse."""
    if config.base_url is None:
        config.refuse_if_set(ConnectionSettings.model_fields, "needs --base-url")
        return
    config.refuse_if_set(_LOCAL_ONLY, "is for a model that runs here; it does not apply to --base-url")
    if "model" not in config.model_fields_set:
        raise UserError("--base-url needs --model, the model's name on the server")
    if config.adapter and not config.adapter.is_dir():
        raise UserError(f"--adapter {config.adapter}: there is no such folder")


def stored_settings(config: EvalConfig) -> dict[str, Any]:
    """Returns the settings for metrics.json. Of the connection only the address is kept: the rest may hold a key."""
    settings = portable_settings(config)
    for name in ConnectionSettings.model_fields:
        del settings[name]
    if config.base_url is not None:
        settings["base_url"] = public_address(config.base_url)
        settings["model"] = config.model
    return settings


def fingerprint_of_replies(config: EvalConfig) -> Fingerprint:
    """Returns all that a reply depends on, apart from its own row."""
    names = config.affecting(Affects.MODEL | Affects.REPLIES)
    if config.base_url is None:
        return fingerprints.fingerprint(config, names)
    # A server's weights cannot be seen. The adapter's stand in for them, where there is one.
    found = fingerprints.fingerprint(config, [name for name in names if name not in ("model", "adapter")])
    found["model"] = config.model
    found["base_url"] = public_address(config.base_url)
    found["extra_body"] = digest(config.extra_body)
    if config.adapter and (config.adapter / "adapter_model.safetensors").is_file():
        found["adapter_checksum"] = fingerprints.of_adapter_weights(config.adapter)
    return found


def fingerprint_of_verdicts(config: ModelConfig) -> Fingerprint:
    """Returns what judges the replies: any matcher, and the built-in judge, which changes between releases."""
    found = fingerprints.fingerprint(config, config.affecting(Affects.VERDICTS))
    source_files = Path(judge.__file__).parent.glob("*.py")
    found["judge_checksum"] = digest({path.name: checksum(path)[:16] for path in source_files})
    return found
