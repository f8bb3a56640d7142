"""What `RAFTTrainer` cannot honour is refused by its name."""

from unittest import mock

import peft
import pytest
import torch
import transformers as hf

from raft_fast import RAFTTrainer, UserError
from raft_fast.batch.example import Example
from reference import tiny
from reference.trainer import stock_model
from tests.trainer.test_transformers_trainer import trainer_of

ROWS = tiny.rows([[]] * 2)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        ({"train_sampling_strategy": "group_by_length"}, "group_by_length"),
        ({"bf16_full_eval": True}, "bf16_full_eval"),
        ({"dtype": torch.float16}, "float16 weights without a loss scale"),
        ({"dtype": torch.float16, "fp16": True}, "float16 weights without a loss scale"),  # a CPU gets no scaler
        ({"settings": {"compute_metrics": print}}, "compute_metrics"),
        ({"settings": {"compute_loss_func": print}}, "compute_loss_func"),
    ],
)
def test_an_argument(tiny_model, arguments, name):
    with pytest.raises(UserError, match=name):
        trainer_of(tiny_model("llama"), ROWS, **arguments)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "Activated LoRA"),
        (peft.AdaLoraConfig(total_step=9, target_modules=["q_proj"]), "ADALORA"),
    ],
)
def test_a_peft_method(tiny_model, config, name):
    folder = tiny_model("llama")[0]
    model = peft.get_peft_model(stock_model(folder), config)
    args = hf.TrainingArguments("out", use_cpu=True)
    with pytest.raises(UserError, match=name):
        RAFTTrainer(model, args, None, ROWS, None, hf.AutoTokenizer.from_pretrained(folder))


def test_kernels_are_chosen_on_the_training_device_where_trainer_would_move_the_model_later(tiny_model):
    """As under DeepSpeed. The meta device stands for a GPU."""
    trainer = trainer_of(
        tiny_model("llama"), [Example("1", "Why?", "So")], {"objective": "sft", "startup_check": False}
    )
    trainer.place_model_on_device = False
    with (
        mock.patch.object(hf.TrainingArguments, "device", torch.device("meta")),
        mock.patch("raft_fast.trainer.trainer.start_on_loaded") as start,
    ):
        trainer._choose_kernels(trainer.train_dataset)
    assert start.call_args.args[0].device.type == "meta"
