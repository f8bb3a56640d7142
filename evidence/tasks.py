"""The design of the experiments on real data. Each takes from minutes to half an hour on one CPU core."""

from dataclasses import replace
from pathlib import Path

from evidence.classifier import Classifier
from evidence.comparison import Comparison
from evidence.recording import Experiment
from evidence.rows import Banking77, Grocery
from evidence.sweep import Sweep

_TEXT_MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_SMALL = {"model": _TEXT_MODEL.format("135M")}
_VISION = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "max_image_tokens": 64}
_COMPARE = {"seeds": 3, "beta": 0.001, "likelihoods": False}
_SHORT = {"epochs": 5, "batch_size": 8}
_RATES = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2


def banking77(source: Path) -> dict[str, Experiment]:
    rows = Banking77(source, shots=3, validation=10, intents=20)
    return {
        "rates-135M": Sweep(rows, _SMALL | _SHORT, _RATES),
        "rates-360M": Sweep(rows, {"model": _TEXT_MODEL.format("360M")} | _SHORT, _RATES[2:]),
        "rates-1.7B": Sweep(rows, {"model": _TEXT_MODEL.format("1.7B")} | _SHORT, _RATES[1:4]),
        "listed-first": Sweep(replace(rows, listed="first"), _SMALL | _SHORT, (3e-3,), seeds=3),
        "listed-last": Sweep(replace(rows, listed="last"), _SMALL | _SHORT, (3e-3,), seeds=3),
        "classifier": Classifier(
            Banking77(source, shots=5, validation=3, test=40),
            _SMALL | {"objective": "sft", "epochs": 10, "batch_size": 16},
        ),
        "banking77": Comparison(
            Banking77(source, shots=1, validation=1, test=10), _SMALL | _COMPARE | {"epochs": 10, "batch_size": 8}
        ),
    }


def grocery(source: Path) -> dict[str, Experiment]:
    training = _VISION | {"epochs": 6, "batch_size": 4}
    return {
        "rates-SmolVLM": Sweep(Grocery(source, validation=8), training, _RATES[2:]),
        "grocery": Comparison(Grocery(source, validation=1, test=16), training | _COMPARE),
    }
