"""Describes the public surface as plain data: once for the release, and again in every test run."""

import inspect
import io
import re
from contextlib import redirect_stdout, suppress

import raft_kernels
from raft_fast.cli import run_command

_ENTRY = re.compile(r"(--\S+?)(?:, (--no-\S+))? (.*)\((?:default: (.*)|required)\)", re.DOTALL)


def help_text(command):
    with redirect_stdout(shown := io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)), suppress(SystemExit):
        run_command(command, ["--help"])
    return re.sub(r"\x1b\[[\d;]*m", "", shown.buffer.getvalue().decode())


def flags(command):
    """{flag: its choices, whether it takes several values, its opposite and its default}, as --help gives them."""
    found = {}
    for entry in re.split(r"\n[│|] (?=--)", help_text(command))[1:]:
        text = " ".join(re.sub(r"[│|](?=\s|$)|╰.*", " ", entry, flags=re.DOTALL).split())
        flag, opposite, rest, default = _ENTRY.fullmatch(text).groups()
        choices = re.match(r"\[?\{(.*?)\}", rest)
        found[flag] = {
            "choices": choices[1].replace(" ", "").split(",") if choices else [],
            "several": rest.startswith("["),
            "opposite": opposite,
            "default": default and default.replace(" ", ""),  # None if required. Lines may wrap anywhere.
        }
    return found


def _parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def kernel_signatures():
    found = {name: _parameters(getattr(raft_kernels, name)) for name in raft_kernels.__all__}
    return found | {"FusedLinearRAFTLoss.forward": _parameters(raft_kernels.FusedLinearRAFTLoss.forward)}
