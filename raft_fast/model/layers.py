"""Moved to `lora.py`."""

from raft_fast.model.lora import fuse_lora as fuse_lora
