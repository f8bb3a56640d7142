"""The settings, once: these classes are the recipe's schema, the flags and their help.

A command's settings are flat, and inherit from sections. A function names the one section that it reads.
Each section declares what its settings affect, and a setting that differs from its section declares its own.
"""

import enum
import functools
import inspect
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from tyro.conf import DisallowNone

from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES

RECIPE_NAME = "recipe.yaml"  # the settings of a run, beside the weights that it trained
PAPER_LR = 1e-4

AttentionBackend = Literal["auto", "flash_attn_3", "flash_attn_4", "flash_attn", "torch_varlen", "blocks", "sdpa"]
Sharing = Literal["all", "pair", "none"]
Precision = Literal["auto", "bfloat16", "float16", "float32"]
Quantize = Literal["none", "nf4", "fp8"]
_Fraction = Annotated[float, Field(ge=0, lt=1)]
if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[tuple(OBJECTIVES)]


class Affects(enum.Flag):
    """The part of a result that a setting can change. Fingerprints, reports and model cards select settings by it."""

    NOTHING = enum.auto()  # where files go, and how the work is carried out
    ROWS = enum.auto()  # which rows are read, and how. A fingerprint holds the rows' checksum instead.
    MODEL = enum.auto()  # which model runs, and how it is prompted
    TRAINING = enum.auto()  # the trained weights
    VALIDATION = enum.auto()  # which weights of a run are the best
    REPLIES = enum.auto()  # the generated text
    VERDICTS = enum.auto()  # which replies count as right


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    not_from_recipe: ClassVar[tuple[str, ...]] = ()  # settings that this command leaves in a recipe unread
    affects: ClassVar[Affects]

    @classmethod
    @functools.cache
    def section_of(cls, name: str) -> type["Settings"]:
        """Returns the class that first declares that setting."""
        return next(section for section in reversed(cls.__mro__) if name in inspect.get_annotations(section))

    @classmethod
    def affecting(cls, parts: Affects) -> list[str]:
        """Returns the names of the settings that affect any of those parts of a result."""
        names = []
        for name in cls.model_fields:
            section = cls.section_of(name)
            own = [note for note in section.model_fields[name].metadata if isinstance(note, Affects)]
            declared = own[0] if own else vars(section)["affects"]
            if declared in parts:
                names.append(name)
        return names

    def refuse_if_set(self, names: Iterable[str], problem: str) -> None:
        """Raises a UserError, "--FLAG `problem`", if any of these settings differs from its default."""
        for name in names:
            default = type(self).model_fields[name].default
            if getattr(self, name) != default:
                prefix = "--no-" if default is True else "--"
                raise UserError(f"{prefix}{name.replace('_', '-')} {problem}")

    @pydantic.field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        """A recipe has no shell to expand `~`."""
        if isinstance(value, tuple):
            return tuple(cls._expand_home(each, field) for each in value)
        if isinstance(value, Path):
            return Path(os.path.expanduser(value))  # noqa: PTH111 (Path's own raises for a name such as ~$a.xlsx)
        if value and field.field_name in ("model", "teacher", "matcher"):
            return os.path.expanduser(value)  # noqa: PTH111
        return value


def _check_encoding(name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}; give a name such as utf-8, cp1250 or gbk") from None
    return name


Encoding = Annotated[str | None, pydantic.AfterValidator(_check_encoding)]


def _as_paths(value: Any) -> Any:
    if isinstance(value, str | Path):
        return [value]
    return value


def _as_written(paths: tuple[Path, ...]) -> str | list[str]:
    if len(paths) == 1:
        return str(paths[0])
    return [str(path) for path in paths]


# One or more. In a recipe, one may stand without a list around it.
DataPaths = Annotated[
    tuple[Path, ...], Field(min_length=1), pydantic.BeforeValidator(_as_paths), pydantic.PlainSerializer(_as_written)
]


def _class_names_or_file(value: Any) -> Any:
    """A single value names a file, which a saved recipe must find from any folder."""
    values = _as_paths(value)
    if isinstance(values, list | tuple) and len(values) == 1:
        return [str(Path(os.path.expanduser(str(values[0]))).resolve())]  # noqa: PTH111
    return values


AnswerFormat = Literal["auto", "text", "letter", "index0", "index1", "solution"]


class DataConfig(Settings):
    """How a data file is read."""

    affects = Affects.ROWS

    columns: tuple[str, ...] = ()
    """FIELD=COLUMN pairs for columns that are not recognised, such as question=Frage. FIELD= leaves a field out."""
    question: str | None = None
    """What to ask of rows that have no question of their own: labelled images or texts."""
    classes: Annotated[tuple[str, ...], pydantic.BeforeValidator(_class_names_or_file)] = ()
    """All the answers that the question has: their names, or a file with one on each line. By default those of the
    adapter, of the data's ClassLabel or folders, or else the training labels."""
    system: str | None = None
    """The system prompt of rows that have none of their own."""
    answer_format: AnswerFormat = "auto"
    """How answers are written, where a file leaves it open: as they stand, as a choice's letter, as its position
    counted from 0 or from 1, or at the end of a worked solution."""
    encoding: Encoding = None
    """Of the data files, such as cp1250. By default UTF-8, UTF-16 or Windows-1252, whichever fits."""
    skip_bad_rows: bool = False
    """Leave out the rows that cannot be used, and count them. Otherwise they are an error."""
    download_images: bool = False
    """Fetch images that are given as http or https URLs."""
    filled_traces: Literal["keep", "drop"] = "keep"
    """The traces that `sample --fill-pairs` got by giving the teacher their answer: use them, or leave them out."""


class ModelConfig(Settings):
    """How a model is loaded and prompted."""

    affects = Affects.MODEL

    model: str = "Qwen/Qwen2.5-VL-7B-Instruct"
    """A Hugging Face name or a local folder."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    adapter: Path | None = None
    """A LoRA adapter to load. Training goes on from it, with its own rank, alpha and targets."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's, or the adapter's, own chat template."""
    instruction: str = "First reason step-by-step, then answer."
    """Added to the question in the prompt of a trace, and not in the prompt of the answer. Empty for none."""
    instruction_position: Literal["after", "before"] = "after"
    """Where the instruction goes. After the question, the prompts share the question too."""
    max_image_tokens: PositiveInt = 1280
    """Larger images are scaled down to this many tokens."""
    sharing: Annotated[Sharing, Affects.TRAINING] = "all"
    """Run each shared prefix once (all), give the answer its own copy of the prompt (pair), or share none."""
    precision: Precision = "auto"
    """Of the frozen model; auto is bfloat16 on a GPU or CPU that multiplies it natively, float16 on other GPUs, and
    float32 on other CPUs. What is resumed keeps the precision that it began in. The adapter is always float32."""
    quantize: Quantize = "none"
    """Hold the language model's frozen layers in 4 bits, which saves memory and needs bitsandbytes; or multiply them
    in FP8, which is faster on Hopper, Ada and Blackwell."""


class GenerationConfig(Settings):
    """How answers are generated and judged."""

    affects = Affects.REPLIES

    generate: bool = True
    """When evaluating, generate answers. Without that there is no accuracy, only the metrics from likelihoods."""
    decode: Literal["auto", "free", "ranked"] = "auto"
    """Let the model write its reply, or take the likeliest of a row's classes or choices. With auto, those are ranked
    if the weights were trained to give them. A server cannot rank, and is held to them where it can be."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply to generate. By default 32 tokens more than the longest answer, or 1024 with reasoning."""
    generation_batch_size: Annotated[PositiveInt | None, Affects.NOTHING] = None
    """Replies that a rank generates at once. By default as many as fit in free memory."""
    matcher: Annotated[str | None, Affects.VERDICTS] = None
    """FILE.py:function, your own function(prediction, answer) -> bool to judge generated answers."""


class Execution(Settings):
    """How the work is carried out. Up to rounding, none of this changes a result."""

    affects = Affects.NOTHING

    micro_batch_tokens: PositiveInt | None = None
    """The most packed tokens that a rank runs at once. By default as many as fit, up to 8192 for a 7B model
    and more for a smaller one (2048 on a CPU)."""
    image_cache_mb: NonNegativeInt | None = None
    """Host memory, for each rank, that keeps encoded images. By default, its share of a quarter of the machine's."""
    attention: AttentionBackend = "auto"
    """With auto, the first that can run here and passes the check before the first step. So too for the next two."""
    loss_backend: Literal["auto", "cublas", "triton", "torch"] = "auto"
    """The head's product in cuBLAS or in Triton, each with a Triton epilogue; or PyTorch alone, as on a CPU."""
    layer_kernels: Literal["auto", "triton", "liger", "torch", "stock"] = "auto"
    """For RMSNorm, SwiGLU and RoPE. Ours, triton, do the MLP's LoRA in the same pass; torch is our layer in plain
    PyTorch, as on a CPU."""
    startup_check: bool = True
    """Before the first step, compare the kernels with the stock model."""


class TrainingExecution(Execution):
    """How training fits into memory, and is spread over the ranks."""

    affects = Affects.NOTHING

    memory_gb: Annotated[float, Field(gt=0, le=1_000_000)] | None = None
    """What the plan may use on each rank. By default the GPU's free memory, or a share of half the machine's.
    With --dry-run, the size of the GPU to plan for."""
    dry_run: bool = False
    """Check the data and print the memory plan, without loading weights or writing anything."""
    gpus: PositiveInt | None = None
    """With --dry-run, the number of GPUs to plan for."""
    checkpointed_layers: NonNegativeInt | None = None
    """Layers with gradient checkpointing. By default as few as memory allows."""
    shard_weights: Literal["auto", "always", "never"] = "auto"
    """Spread the model over the ranks, and gather a layer at a time. With auto, as far as memory requires."""
    zero_stage: Literal[2, 3] = 3
    """ZeRO-2 shards gradients and the optimizer, and never the weights."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer, or the weights too, in host memory."""
    compile: DisallowNone[bool | None] = None
    """Compile the layers with torch.compile, in place of --layer-kernels. By default only on a CPU, where a C++
    compiler is installed and the run is long enough to repay it."""
    workers: NonNegativeInt | None = None
    """Processes, for each rank, that decode, tokenise and pack ahead. By default up to 4 on a GPU, none on a CPU."""
    profile: bool = False
    """Write a PyTorch trace of two steps to profile/ in the run's folder."""


class FolderConfig(Settings):
    """Where a run is kept, and how often. None of this changes what it learns."""

    affects = Affects.NOTHING

    output: Path = Path("runs/raft")
    """The run's folder. If it holds this run unfinished, training resumes from the newest checkpoint."""
    overwrite: bool = False
    """Replace a run in that folder that is finished, or that this command cannot resume."""
    label: str | None = None
    """The method's name in reports. By default, the objective and the settings that set the run apart."""
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics there."""
    save_every: NonNegativeInt = 0
    """Save a checkpoint every so many steps; 0 for about every five minutes."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints to keep."""


class ValidationConfig(Settings):
    """Evaluation during training."""

    affects = Affects.VALIDATION

    eval_data: Annotated[Path | None, Affects.ROWS] = None
    """Validation rows, evaluated before and after training."""
    eval_every: NonNegativeInt = 0
    """Also evaluate them every so many steps, and keep the best adapter in best/."""
    best_by: Literal["accuracy", "rda", "log_likelihood"] = "accuracy"
    """What makes an adapter the best."""


class ObjectiveConfig(Settings):
    """The loss, and the rows and traces that each step draws for it."""

    affects = Affects.TRAINING

    objective: ObjectiveName = "raft"
    """RAFT (Eq. 10), or a baseline."""
    beta: NonNegativeFloat | None = None
    """The weight of the reasoning term: 0.001 for raft, 0.1 for orpo. Or the rewards' scale: dpo 0.1, simpo 2."""
    simpo_gamma: NonNegativeFloat = 1.0
    """SimPO's target margin."""
    reward: Literal["log_odds", "mean_logprob"] = "log_odds"
    """What RAFT's reasoning term compares: log-odds (Eq. 9), or the mean log-probability."""
    sft_average: Literal["example", "token"] = "example"
    """Average the SFT term over the batch's examples (Eq. 10), or over its answer tokens."""
    pairs: Literal["resample", "fixed"] = "resample"
    """Draw each example's pair of traces anew every epoch (Eq. 5), or once."""
    negatives: PositiveInt = 1
    """Wrong traces to set against each right one. They share its prompt, and their losses are averaged."""
    unpaired: Literal["drop", "keep"] = "keep"
    """Rows without both kinds of trace: keep them for the SFT term, or leave them out, as the paper does.
    An objective without that term, such as DPO, always leaves them out."""
    without: Literal["neither", "positive", "negative"] = "neither"
    """Leave one kind of trace out of RAFT's reasoning term (Table 6)."""
    swap_pairs: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the rows whose right and wrong traces are exchanged (A.5)."""
    steps: Annotated[int, Field(gt=0, le=10**12)] = 400
    """Optimizer steps."""
    epochs: Annotated[float, Field(gt=0, le=1_000_000)] | None = None
    """Passes over the training rows, in place of --steps. Rounded up to whole steps."""
    batch_size: PositiveInt = 32
    """Examples in a step, over all ranks together."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the adapter's initial weights, the order of the examples and the pairs."""

    @property
    def objective_beta(self) -> float:
        """`beta` if it is set, and else the objective's usual one."""
        if self.beta is None:
            return OBJECTIVES[self.objective].beta
        return self.beta

    def in_steps(self, n_rows: int) -> Self:
        """Returns these settings with any `epochs` over so many rows turned into `steps`."""
        if self.epochs is None:
            return self
        steps = math.ceil(round(self.epochs * n_rows / self.batch_size, 9))  # 1.1 * 100 is a little over 110
        return self.model_copy(update={"steps": max(1, steps), "epochs": None})


class OptimizerConfig(Settings):
    """AdamW and its schedule."""

    affects = Affects.TRAINING

    lr: PositiveFloat | None = None
    """AdamW's peak learning rate, with linear warm-up and cosine decay. By default the paper's 0.0001; for a new
    adapter with an SFT term on a model narrower than its 7B, more, up to 0.003."""
    warmup_ratio: _Fraction = 0.05
    """The share of the steps that warm up."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 for no clipping."""

    @property
    def peak_lr(self) -> float:
        """`lr`, which a run sets before it starts; or else the paper's."""
        return self.lr or PAPER_LR


class TuningConfig(Settings):
    """Which weights train."""

    affects = Affects.TRAINING

    full_fine_tuning: bool = False
    """Train the model's own weights, not an adapter, and save them in model/."""
    train_vision: bool = False
    """Train the vision encoder too. Its output can then not be cached."""
    lora_rank: PositiveInt = 4
    """The rank of the adapter."""
    lora_alpha: PositiveInt = 8
    """The adapter is scaled by alpha / rank."""
    lora_dropout: _Fraction = 0.0
    """Dropout on the adapter's input."""
    lora_targets: tuple[str, ...] = ()
    """Names of the linear layers to adapt, such as q_proj; none given means all of them."""


class InferenceConfig(Execution, ModelConfig):
    """What an engine needs to score and generate."""

    shard: Annotated[bool, Affects.NOTHING] = False
    """Shard the model over the ranks with ZeRO-3, if it is too large for one. Generation is then slower."""


class TrainConfig(
    TrainingExecution,
    GenerationConfig,
    ValidationConfig,
    FolderConfig,
    TuningConfig,
    OptimizerConfig,
    ObjectiveConfig,
    DataConfig,
    ModelConfig,
):
    """Train a LoRA adapter with RAFT. The defaults are the paper's recipe, except that rows without a pair are kept.

    An optional first argument names a YAML recipe, whose keys are these flags with underscores; flags override it.
    With neither a recipe nor --data, the bundled example runs.
    """

    data: Annotated[DataPaths | None, Affects.ROWS] = None
    """The training rows: files, folders of image classes or Hub names."""


def unused_settings(objective_name: str) -> list[str]:
    """Returns the names of the settings that have no effect with that objective."""
    objective = OBJECTIVES[objective_name]
    unused = []
    if objective_name != "raft":
        unused += ["without", "reward"]
    if objective_name != "simpo":
        unused.append("simpo_gamma")
    if objective.imitates is None or objective.averages_tokens:
        unused.append("sft_average")
    if objective.prefers is None:
        unused.append("negatives")
    if objective.traces is None:
        unused.append("swap_pairs")
    return unused


def refuse_with_quantized(config: TrainConfig, weights: str) -> None:
    """Refuses the settings that cannot work with quantised weights. `weights` names them in the message."""
    if config.full_fine_tuning:
        raise UserError(f"--full-fine-tuning does not work with {weights}: only an adapter can train on them")
    if config.shard_weights == "always":
        raise UserError(f"--shard-weights always does not work with {weights}: DeepSpeed cannot shard them")
    if config.offload == "all":
        raise UserError(f"--offload all does not work with {weights}: DeepSpeed cannot offload them")


def check_settings(config: TrainConfig) -> None:
    """Refuses a setting that would have no effect, or that conflicts with another."""
    config.refuse_if_set(unused_settings(config.objective), f"does not apply to --objective {config.objective}")
    if config.full_fine_tuning:
        of_adapters = "adapter", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"
        config.refuse_if_set(of_adapters, "does not apply to --full-fine-tuning")
    if config.quantize != "none":
        bits = 8 if config.quantize == "fp8" else 4
        refuse_with_quantized(config, f"the {bits}-bit weights of --quantize {config.quantize}")
    if config.gpus and not config.dry_run:
        raise UserError("--gpus is for --dry-run; to train on several, give the `deepspeed` launcher --num_gpus")
    if config.eval_every and not config.eval_data:
        raise UserError("--eval-every needs --eval-data")
    if config.eval_every and config.best_by == "accuracy" and not config.generate:
        raise UserError("there is no accuracy with --no-generate; choose another --best-by")
