"""Every setting of a run, once: this class is the recipe's schema, the flags and their help."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from raft_fast.errors import UserError, closest

FORMAT_VERSION = 1  # of a recipe, and of the run folder that holds one as config.yaml

Sharing = Literal["all", "pair", "none"]
AttentionBackend = Literal["auto", "flash_attn", "torch_varlen", "sdpa"]
_Fraction = Annotated[float, Field(ge=0, lt=1)]


class TrainConfig(BaseModel):
    """Train a LoRA adapter with RAFT. The defaults are the paper's recipe.

    An optional first argument names a YAML recipe, whose keys are these flags with underscores; flags override it.
    With neither a recipe nor --data, the bundled example runs.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = "Qwen/Qwen2.5-VL-7B-Instruct"
    """A Hugging Face name or a local folder: Qwen2.5-VL, SmolVLM, Llama or Qwen2."""
    data: Path | None = None
    """The training rows, as JSON Lines."""
    eval_data: Path | None = None
    """Held-out rows, scored before and after training."""
    output: Path = Path("runs/raft")
    """The run's folder."""
    overwrite: bool = False
    """Replace a run that is already in that folder."""
    adapter: Path | None = None
    """A LoRA adapter to start from. Its own LoRA settings replace those below."""

    objective: Literal["raft", "sft"] = "raft"
    """RAFT (Eq. 10), or its SFT term alone."""
    beta: NonNegativeFloat = 1e-3
    """The weight of the reasoning term."""
    reward: Literal["log_odds", "mean_logprob"] = "log_odds"
    """What the reasoning term compares: log-odds (Eq. 9), or the mean log-probability."""
    sft_average: Literal["example", "token"] = "example"
    """Average the SFT term over the batch's examples (Eq. 10), or over its answer tokens."""
    instruction: str = "First reason step-by-step, then answer."
    """What the prompt of a trace has that the prompt of the answer lacks. Empty for none."""
    instruction_position: Literal["after", "before"] = "after"
    """Where the instruction goes. After the question, the prompts share the question too."""
    pairs: Literal["resample", "fixed"] = "resample"
    """Draw each example's pair of traces anew every epoch (Eq. 5), or once."""
    unpaired: Literal["drop", "keep"] = "drop"
    """Rows without both kinds of trace: leave them out, as the paper does, or keep them for the SFT term."""

    steps: PositiveInt = 400
    """Optimizer steps."""
    batch_size: PositiveInt = 32
    """Examples in a step, over all ranks together."""
    lr: PositiveFloat = 1e-4
    """AdamW's peak learning rate, with linear warm-up and cosine decay."""
    warmup_ratio: _Fraction = 0.05
    """The share of the steps that warm up."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 for no clipping."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the adapter's initial weights, the order of the examples and the pairs."""
    save_every: NonNegativeInt = 0
    """Also save the adapter under checkpoints/ every so many steps; 0 for only at the end."""

    lora_rank: PositiveInt = 4
    """The rank of the adapter."""
    lora_alpha: PositiveInt = 8
    """The adapter is scaled by alpha / rank."""
    lora_dropout: _Fraction = 0.0
    """Dropout on the adapter's input."""
    lora_targets: tuple[str, ...] = ()
    """Names of the language model's linear layers to adapt, such as q_proj; none given means all of them."""

    micro_batch_tokens: PositiveInt = 8192
    """The most packed tokens that a rank runs at once. It sets the memory used, and does not change the update."""
    max_image_tokens: PositiveInt = 1280
    """Larger images are scaled down to this many tokens."""
    image_cache_mb: NonNegativeInt = 2048
    """Host memory, for each rank, that keeps encoded images from step to step."""
    sharing: Sharing = "all"
    """Run each shared prefix once (all), give the answer its own copy of the prompt (pair), or share none."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of the frozen model; auto is bfloat16 on a GPU that has it. The adapter is always float32."""
    attention: AttentionBackend = "auto"
    """With auto, the first of the three that can run."""
    loss_backend: Literal["auto", "triton", "torch"] = "auto"
    """With auto, Triton on a GPU and PyTorch on a CPU."""
    activation_checkpointing: bool = True
    """Recompute each layer in the backward pass, to save memory."""
    startup_check: bool = True
    """Before the first step, compare the fast path with the model's own forward pass."""
    zero_persistence_threshold: NonNegativeInt = 100_000
    """ZeRO-3 keeps parameters with fewer elements than this whole on every rank."""
    zero_reuse_distance: NonNegativeInt = 1_000_000_000
    """ZeRO-3 keeps a gathered parameter if it is needed again within this many elements."""
    zero_prefetch: NonNegativeInt = 50_000_000
    """Elements that ZeRO-3 gathers ahead of their use."""


class _RecipeLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, where YAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_recipe(path: Path) -> TrainConfig:
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _RecipeLoader)
    except OSError as error:
        raise UserError(f"{path}: cannot read the recipe: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not a valid YAML recipe: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path}: a recipe is lines of 'setting: value'")
    if (version := settings.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"{path}: format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    try:
        return TrainConfig.model_validate(settings)
    except ValidationError as error:
        raise UserError("\n".join(f"{path}: {_explain(detail)}" for detail in error.errors())) from None


def _explain(detail: Any) -> str:
    key = str(detail["loc"][0])
    if detail["type"] != "extra_forbidden":
        return f"{key} is {detail['input']!r}: {detail['msg']}"
    suggestion = "lr" if key == "learning_rate" else closest(key, TrainConfig.model_fields)
    return f"unknown setting {key!r}; " + (f"did you mean {suggestion!r}?" if suggestion else "--help lists them all")


def write_recipe(config: TrainConfig, path: Path) -> None:
    """Writes every setting, so that the recipe means the same if a default changes, and from any directory."""
    settings = {"format_version": FORMAT_VERSION} | config.model_dump(mode="json")
    settings |= {name: str(value.absolute()) for name, value in config if isinstance(value, Path)}
    if Path(config.model).is_dir():
        settings["model"] = str(Path(config.model).absolute())
    path.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
