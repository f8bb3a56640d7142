"""The settings of a comparison, and those of each run and evaluation in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from raft_fast.config import Affects, DataConfig, DataPaths, ObjectiveName, TrainConfig, unused_settings
from raft_fast.errors import UserError
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.objectives import OBJECTIVES
from raft_fast.store.run_folder import RunFolder
from raft_fast.store.trained import answers_with_reasoning

_BETAS = 0.001, 0.1, 1.0
_HELD_OUT_SHARE = 0.2
_Share = Annotated[float, Field(gt=0, lt=1)]


class CompareConfig(TrainConfig):
    """Train SFT, and RAFT at a few betas, on the same rows and seeds, and say whether RAFT is more accurate.

    It takes the flags of `train`, and its recipe as an optional first argument. The same command resumes.
    """

    not_from_recipe: ClassVar[tuple[str, ...]] = ("beta", "output")  # a recipe is of one run
    affects = Affects.NOTHING  # its own settings only choose the jobs and their rows, and each job has a record

    output: Path = Path("runs/compare")
    """The folder for the report, the rows and the runs. If it holds this comparison, only what is missing is done."""
    overwrite: bool = False
    """Replace a comparison in that folder that has other settings or training rows."""
    dry_run: bool = False
    """Check the data and print the runs and their epochs, without loading weights or writing anything."""
    test_data: DataPaths | None = None
    """The rows that the verdict is about: files, folders of image classes or Hub names. By default, part of --data."""
    test_share: _Share = _HELD_OUT_SHARE
    """Without --test-data, the share of --data that is held out for the verdict."""
    seeds: PositiveInt = 3
    """Runs of each method, with the seeds from --seed on."""
    betas: tuple[PositiveFloat, ...] = ()
    """RAFT's betas to choose among, on the validation rows. By default --beta if given, or else 0.001, 0.1 and 1."""
    objectives: tuple[ObjectiveName, ...] = ()
    """Further methods to set beside SFT and RAFT, each with its own usual beta."""
    validation_share: _Share = _HELD_OUT_SHARE
    """Without --eval-data, the share of --data that is held out to choose beta and to calibrate the confidence in
    a class. No method trains on it."""
    likelihoods: bool = True
    """On the test rows, also measure RDA and the answers' likelihoods. The verdict needs neither."""

    @property
    def raft_betas(self) -> list[float]:
        if self.betas:
            return sorted(set(self.betas))
        if self.beta is not None:
            return [self.beta]
        return list(_BETAS)

    @property
    def needs_validation(self) -> bool:
        return len(self.raft_betas) > 1 or self.eval_every > 0

    def scores_likelihoods(self, split: str) -> bool:
        """On the validation rows they break a tie between betas."""
        return self.likelihoods or split == "validation"

    def rows_file(self, split: str) -> Path:
        return self.output / "rows" / f"{split}.jsonl"


@dataclass(frozen=True)
class Method:
    objective: str
    beta: float | None = None

    @property
    def title(self) -> str:
        title = OBJECTIVES[self.objective].title
        if self.beta is None:
            return title
        return f"{title} at beta {self.beta:g}"

    @property
    def folder(self) -> str:
        if self.beta is None:
            return self.objective
        return f"{self.objective}-{self.beta:g}"


def methods_of(config: CompareConfig) -> list[Method]:
    methods = [Method("sft")]
    for beta in config.raft_betas:
        methods.append(Method("raft", beta))
    for objective in dict.fromkeys(config.objectives):
        if objective not in ("sft", "raft"):
            methods.append(Method(objective))
    return methods


def check_comparable(config: CompareConfig) -> None:
    """Refuses the settings that a comparison cannot obey."""
    if not config.data:
        raise UserError("give the rows as --data")
    if config.objective != "raft":
        raise UserError("SFT and RAFT are always compared; add others with --objectives")
    if config.betas and config.beta is not None:
        raise UserError("give --beta or --betas, not both")
    if config.test_data and config.test_share != _HELD_OUT_SHARE:
        raise UserError("give --test-data or --test-share, not both")
    if config.label:
        raise UserError("--label would give every method one name")
    if not config.generate:
        raise UserError("the verdict is about accuracy, which --no-generate leaves out")
    if "simpo" not in config.objectives:
        config.refuse_if_set(["simpo_gamma"], "needs --objectives simpo")
    folders = {method.folder for method in methods_of(config)}
    if len(folders) < len(methods_of(config)):
        raise UserError("two of --betas agree in their first six digits, which name their runs")


def _shared(config: CompareConfig, kind: type[TrainConfig | EvalConfig]) -> dict[str, Any]:
    """Returns the settings that `kind` has too. The way to read the user's files is left out: runs name rows/."""
    names = kind.model_fields.keys() - DataConfig.model_fields.keys()
    return {name: value for name, value in config if name in names}


def training_config(config: CompareConfig, method: Method, seed: int) -> TrainConfig:
    """Returns the settings of one run. Those that its objective has no use for go back to their defaults."""
    settings = _shared(config, TrainConfig)
    for name in unused_settings(method.objective):
        del settings[name]
    settings.update(objective=method.objective, beta=method.beta, seed=seed, overwrite=True)
    settings["data"] = config.rows_file("train")
    if config.answer_format == "text":  # or `train` with this run's recipe would read the answers in another way
        settings["answer_format"] = "text"
    settings["eval_data"] = None
    if config.eval_every:
        settings["eval_data"] = config.rows_file("validation")
    settings["output"] = config.output / "runs" / method.folder / f"seed-{seed}"
    return TrainConfig(**settings)


def trained_weights(run: TrainConfig) -> Path:
    """Returns the folder of the run's weights that are evaluated."""
    folder = RunFolder(run.output)
    if run.eval_every:
        return folder.best
    if run.full_fine_tuning:
        return folder.model
    return folder.adapter


def evaluation_config(config: CompareConfig, run: TrainConfig | None, split: str) -> EvalConfig:
    """Returns the settings that evaluate a run's result, or with None the model that the runs start from."""
    settings = _shared(config, EvalConfig)
    settings.update(data=config.rows_file(split), overwrite=True, shard=config.shard_weights == "always")
    if run is None:
        settings["output"] = config.output / "runs" / "untrained" / split
        return EvalConfig(**settings)
    settings.update(output=run.output / split, reasoning=answers_with_reasoning(run))
    if run.full_fine_tuning:
        settings["model"] = str(trained_weights(run))
    else:
        settings["adapter"] = trained_weights(run)
    return EvalConfig(**settings)
