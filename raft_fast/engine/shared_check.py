"""Moved to model/shared_rows/check.py."""

from raft_fast.model.scoring import TOLERANCES
from raft_fast.model.shared_rows.check import error_line

__all__ = ["TOLERANCES", "error_line"]
