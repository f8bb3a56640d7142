"""Imported by the process that victims are forked from: all that a run would take long to import."""

import gc
import os
from contextlib import suppress
from importlib import import_module

gc.set_threshold(200_000)  # as in conftest.py
os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
os.environ["HF_HUB_OFFLINE"] = "1"
import_module("tests.shortcuts").take_shortcuts()
for module in (
    "raft_fast.training.loop",
    "raft_fast.commands.train",
    "raft_fast.commands.eval",
    "raft_fast.engine.start",
    "raft_fast.evaluation.predictions",
    "raft_fast.store.checkpoints",
    "deepspeed.runtime.zero.stage3",
    "scipy.stats",
    "deepspeed.launcher.launch",
    "deepspeed.launcher.runner",
    "torch._inductor.compile_fx",
    "pytest",
    "setuptools",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.models.qwen2_5_vl.processing_qwen2_5_vl",
    "tests.training.victims",
    "tests.training.faults",
):
    import_module(module)
# peft and DeepSpeed import these as a run starts, in the releases that have them.
for module in (
    "bitsandbytes",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.quantization.config",
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
):
    with suppress(ImportError):
        import_module(module)
import_module("deepspeed.utils.nvtx").enable_nvtx = False  # marks for NVIDIA's profiler
import_module("raft_fast.families").packed_families()
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("qwen2")
import_module("raft_fast.cli").parse("train", [])
gc.freeze()  # or each victim's collector would copy all these pages
