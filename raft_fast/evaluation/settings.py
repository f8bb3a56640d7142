"""The settings of `eval`."""

from pathlib import Path

from raft_fast.config import DataConfig, DataPaths, GenerationConfig, InferenceConfig


class EvalConfig(InferenceConfig, GenerationConfig, DataConfig):
    """Evaluate a model, alone or with an adapter.

    An adapter brings its model. It, or a fully tuned model, brings the instruction, the image size, --quantize and
    --reasoning.
    """

    data: DataPaths
    """The rows: files, folders of image classes or Hub names."""
    output: Path
    """The folder for metrics.json and predictions.jsonl."""
    overwrite: bool = False
    """Replace an evaluation that is already in that folder."""
    reasoning: bool = False
    """Ask with the instruction, and take the answer from the end of the reasoning."""
