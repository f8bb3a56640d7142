"""Reasoning-Aware Fine-Tuning on the fast path. The public surface is the command line; see `raft-fast --help`."""

__all__: list[str] = []
