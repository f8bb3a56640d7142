"""The settings of a comparison, and those of each run and evaluation in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from raft_fast.config import DataConfig, DataPaths, ObjectiveName, TrainConfig
from raft_fast.errors import UserError
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.objectives import OBJECTIVES
from raft_fast.recipes import answers_with_reasoning
from raft_fast.training.run_folder import RunFolder

DEFAULTS: dict[str, Any] = {"output": Path("runs/compare"), "unpaired": "keep"}  # where they differ from `train`'s
_BETAS = 0.001, 0.1, 1.0


class CompareConfig(TrainConfig):
    """Train SFT, and RAFT at a few betas, on the same rows and seeds, and say whether RAFT is more accurate.

    It takes the flags of `train`, and its recipe as an optional first argument. The same command resumes.
    """

    test_data: DataPaths | None = None
    """The rows that the verdict is about: files, folders of image classes or Hub names."""
    seeds: PositiveInt = 3
    """Runs of each method, with the seeds from --seed on."""
    betas: tuple[PositiveFloat, ...] = ()
    """RAFT's betas to choose among, on the validation rows. By default --beta if given, or else 0.001, 0.1 and 1."""
    objectives: tuple[ObjectiveName, ...] = ()
    """Further methods to set beside SFT and RAFT, each with its own usual beta."""
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Without --eval-data, the share of --data that is held out to choose beta, and that no method trains on."""
    likelihoods: bool = True
    """On the test rows, also measure RDA and the answers' likelihoods. The verdict needs neither."""

    @property
    def raft_betas(self) -> list[float]:
        return sorted(set(self.betas or (_BETAS if self.beta is None else [self.beta])))

    @property
    def needs_validation(self) -> bool:
        return len(self.raft_betas) > 1 or self.eval_every > 0


@dataclass(frozen=True)
class Method:
    objective: str
    beta: float | None = None

    @property
    def title(self) -> str:
        return OBJECTIVES[self.objective].title + ("" if self.beta is None else f" at beta {self.beta:g}")

    @property
    def folder(self) -> str:
        return self.objective + ("" if self.beta is None else f"-{self.beta:g}")


def methods_of(config: CompareConfig) -> list[Method]:
    others = [name for name in dict.fromkeys(config.objectives) if name not in ("sft", "raft")]
    return [Method("sft"), *(Method("raft", beta) for beta in config.raft_betas), *map(Method, others)]


def check_comparable(config: CompareConfig) -> None:
    refusals = {
        "give the training rows as --data": not config.data,
        "give the rows to judge by as --test-data": not config.test_data,
        "SFT and RAFT are always compared; add others with --objectives": config.objective != "raft",
        "give --beta or --betas, not both": config.betas and config.beta is not None,
        "--label would give every method one name": config.label,
        "the verdict is about accuracy, which --no-generate leaves out": not config.generate,
        "--simpo-gamma needs --objectives simpo": "simpo" not in config.objectives
        and config.simpo_gamma != TrainConfig().simpo_gamma,
    }
    for refusal in filter(refusals.get, refusals):
        raise UserError(refusal)


def _shared(config: CompareConfig, kind: type[TrainConfig | EvalConfig]) -> dict[str, Any]:
    """The runs read the comparison's own canonical files, so the way to read the user's does not go along."""
    return {name: value for name, value in config if name in kind.model_fields.keys() - DataConfig.model_fields.keys()}


def training_config(config: CompareConfig, method: Method, seed: int, data: Path, validation: Path) -> TrainConfig:
    """Returns the settings of one run. Those that its objective has no use for go back to their defaults."""
    objective, settings = OBJECTIVES[method.objective], _shared(config, TrainConfig)
    applies = {
        "without": method.objective == "raft",
        "reward": method.objective == "raft",
        "swap_pairs": method.objective != "sft",
        "simpo_gamma": method.objective == "simpo",
        "sft_average": objective.imitates and not objective.averages_tokens,
        "negatives": objective.prefers,
        "unpaired": method.objective == "raft",
    }
    settings = {name: value for name, value in settings.items() if applies.get(name, True)}
    settings |= {"objective": method.objective, "beta": method.beta, "seed": seed, "data": data, "overwrite": True}
    settings["eval_data"] = validation if config.eval_every else None
    settings["output"] = config.output / "runs" / method.folder / f"seed-{seed}"
    return TrainConfig(**settings)


def evaluation_config(config: CompareConfig, run: TrainConfig | None, data: Path, output: Path) -> EvalConfig:
    """Returns the settings that evaluate a run's result, or with None the model that the runs start from."""
    settings = _shared(config, EvalConfig)
    settings.update(data=data, output=output, overwrite=True)
    settings["shard"] = config.shard_weights == "always"
    if run:
        folder = RunFolder(run.output)
        trained = folder.best if run.eval_every else folder.model if run.full_fine_tuning else folder.adapter
        settings |= {"model": str(trained)} if run.full_fine_tuning else {"adapter": trained}
        settings["reasoning"] = answers_with_reasoning(run)
    return EvalConfig(**settings)
