"""Moved to model/shared_rows/check.py."""

from raft_fast.model.shared_rows.check import error_line as error_line
