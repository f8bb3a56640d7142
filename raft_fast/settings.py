"""Resolves and checks a command's settings."""

from raft_fast.config import TrainConfig
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES


def _refuse_if_set(config: TrainConfig, name: str, mode: str) -> None:
    if getattr(config, name) != TrainConfig.model_fields[name].default:
        raise UserError(f"--{name.replace('_', '-')} does not apply to {mode}")


def refuse_with_quantized(config: TrainConfig, weights: str) -> None:
    conflicts = {
        "--full-fine-tuning": (config.full_fine_tuning, "only an adapter can train on them"),
        "--shard-weights always": (config.shard_weights == "always", "DeepSpeed cannot shard them"),
        "--offload all": (config.offload == "all", "DeepSpeed cannot offload them"),
        "--compile": (config.compile, "use --layer-kernels"),
    }
    for flag, (is_set, reason) in conflicts.items():
        if is_set:
            raise UserError(f"{flag} does not work with {weights}: {reason}")


def check_settings(config: TrainConfig) -> None:
    """Refuses a setting that would have no effect."""
    objective = OBJECTIVES[config.objective]
    applies = {
        "without": config.objective == "raft",
        "reward": config.objective == "raft",
        "simpo_gamma": config.objective == "simpo",
        "sft_average": objective.imitates is not None and not objective.averages_tokens,
        "negatives": objective.prefers is not None,
        "unpaired": objective.imitates == "answer",
        "swap_pairs": objective.prefers is not None or objective.imitates == "positive",
    }
    for name, has_effect in applies.items():
        if not has_effect:
            _refuse_if_set(config, name, f"--objective {config.objective}")
    if config.full_fine_tuning:
        for name in ("adapter", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"):
            _refuse_if_set(config, name, "--full-fine-tuning")
    if config.quantize != "none":
        refuse_with_quantized(config, f"the 4-bit weights of --quantize {config.quantize}")
    if config.gpus and not config.dry_run:
        raise UserError("--gpus is for --dry-run; to train on several, give the `deepspeed` launcher --num_gpus")
    if config.eval_every and not config.eval_data:
        raise UserError("--eval-every needs --eval-data")
    if config.eval_every and config.best_by == "accuracy" and not config.generate:
        raise UserError("there is no accuracy with --no-generate; choose another --best-by")
