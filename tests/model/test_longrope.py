"""longrope's frequencies depend on a sequence's length. Each must get those that the stock model gives it alone."""

import pytest

from reference import tiny
from reference.trainer import save_random_adapter
from tests.model.test_generate import Case
from tests.model.test_shared_rows import Run, assert_same_as_plain


def folders_with(name, limit, folder):
    n_frequencies = 4 if name == "phi3" else 8
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": limit}
    rope |= {"short_factor": [1.0] * n_frequencies, "long_factor": [4.0] * n_frequencies}
    model = tiny.save_model(name, folder / "model", rope_parameters=rope, original_max_position_embeddings=limit)
    return model, save_random_adapter(model, folder / "adapter")


@pytest.mark.parametrize("name", ["phi3", "llama", "granite"])
def test_each_sequence_is_scored_as_it_is_alone(name, tmp_path):
    """The limit lies between the lengths of two sequences that differ by one token."""
    rows = tiny.rows([[]] * 4)
    rows += [rows[0] | {"id": f"x{count}", "answer": "x" * count} for count in range(12, 24)]
    folders, data = folders_with(name, 32, tmp_path), tiny.write_rows(tmp_path, rows)
    run = Run(folders, data)
    assert {30, 31, 32, 33} <= set(run.batch.key_lengths)
    assert run.engine.sharing == "all" and bool(run.model.family.why_not_packed) == (name == "granite")
    assert_same_as_plain(run, folders, data)


@pytest.mark.parametrize("limit", [18, 26])
def test_each_reply_is_generated_as_it_is_alone(limit, tmp_path):
    folders = folders_with("phi3", limit, tmp_path)
    case = Case(lambda name: folders, tmp_path, "phi3")
    case.model.generation_config.eos_token_id = [2]
    lengths = [len(prompt.tokens) for prompt in case.prompts]
    assert min(lengths) < limit < max(lengths) and any(length <= limit < length + 7 for length in lengths)
    assert case.generate() == case.stock()
