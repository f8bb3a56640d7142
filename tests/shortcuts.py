"""Spares the libraries work that they repeat or throw away in every test. No result changes.

A test that starts a new Python, such as the one of `launch/train.py`, runs without any of this.
"""

import functools
import inspect
import os
from types import FunctionType

import jinja2
from transformers import PretrainedConfig
from tyro._parsers import ParserSpecification

from raft_fast.config import Settings


def _build_each_commands_parser_once():
    build, built = ParserSpecification.from_callable_or_type, {}

    def known_parser(kind, *arguments, **options):
        if not (isinstance(kind, type) and issubclass(kind, Settings)):
            return build(kind, *arguments, **options)
        if kind not in built:
            built[kind] = build(kind, *arguments, **options)
        return built[kind]

    ParserSpecification.from_callable_or_type = known_parser


def _read_each_signature_once():
    """torch reads one at each call of an autograd function, and ZeRO-3 makes every linear layer such a call."""
    signature = inspect.signature
    cached = functools.lru_cache(256)(signature)

    def known_signature(function, **options):
        if isinstance(function, FunctionType) and function.__name__ == "forward" and not options:
            return cached(function)
        return signature(function, **options)

    inspect.signature = known_signature


def take_shortcuts():
    os.fsync = os.fstat  # it matters only if the power fails; what a killed process wrote stays
    PretrainedConfig.__repr__ = object.__repr__  # every load formats one for a log line that is not shown
    jinja2.Environment.compile = functools.lru_cache(64)(jinja2.Environment.compile)  # peft's card, at every save
    _build_each_commands_parser_once()
    _read_each_signature_once()
