"""Puts a comparison's results into plain words, as Markdown."""

import textwrap

from raft_fast.reporting.tables import as_markdown, markdown_table
from raft_fast.reporting.verdict import SFT, UNTRAINED, Record

_FITTED = 0.1  # nats an answer; an SFT term below this is near 0
_OPENINGS = {
    "better": "Better: RAFT is more accurate than SFT on these rows.",
    "worse": "Worse: RAFT is less accurate than SFT on these rows.",
    "can't tell": "Can't tell: these runs do not show that RAFT is more or less accurate than SFT.",
}


def _points(difference: Record) -> str:
    return f"{100 * difference['mean']:+.1f} points ({100 * difference['low']:+.1f} to {100 * difference['high']:+.1f})"


def _verdict(comparison: Record) -> str:
    raft = comparison["methods"][comparison["chosen"]]
    sft = comparison["methods"][SFT]
    difference = raft["against_sft"]
    n_seeds = comparison["seeds"]
    is_grouped = comparison["test_groups"] < comparison["test_rows"]
    sample = f"{comparison['test_rows']:,} test rows"
    if is_grouped:
        sample = f"the {comparison['test_groups']:,} group(s) of the {sample}"
    if n_seeds > 1:
        sample += f" and {n_seeds} seeds"

    sentences = [
        f"**{_OPENINGS[comparison['verdict']]}**",
        f"{comparison['chosen']} has {raft['accuracy']:.1%} right, and SFT {sft['accuracy']:.1%}.",
        f"The difference is {_points(difference)}, with a paired 95% interval over {sample}.",
    ]
    if is_grouped:
        sentences.append("Rows that share an image or a question are one group, since they are won or lost together.")
    if not difference["different"]:
        sentences.append("The two gave the very same answer to every row, so the reasoning term changed nothing here.")
    elif n_seeds == 1:
        sentences.append("One seed cannot show how much is luck: `--seeds 3` adds two.")
    elif comparison["verdict"] == "can't tell" and difference["seeds_share"] > 0.5:
        sentences.append(
            f"{difference['seeds_share']:.0%} of the interval's width comes from having only {n_seeds} seeds, "
            f"and more test rows would do little: `--seeds {n_seeds + 2}` adds two."
        )
    elif comparison["verdict"] == "can't tell":
        more = "groups" if is_grouped else "test rows"
        sentences.append(f"The interval's width comes mostly from the test rows, so more {more} would narrow it.")
    return " ".join(sentences) + "\n"


def _cost(comparison: Record) -> str:
    raft = comparison["methods"][comparison["chosen"]]
    sft = comparison["methods"][SFT]
    text = (
        f"**Cost:** RAFT trained on {raft['training_tokens'] / sft['training_tokens']:.1f} times the tokens of SFT, in "
        f"{raft['training_seconds'] / sft['training_seconds']:.1f} times the time "
        f"({raft['training_seconds']:,.0f} s a run against {sft['training_seconds']:,.0f} s). "
        f"The teacher's work comes on top."
    )
    if raft["decode"] == "free":
        text += f" RAFT's answers have {raft['output_tokens']:.1f} tokens, and SFT's {sft['output_tokens']:.1f}."
    return text + "\n"


def _shown(value: float | None, form: str) -> str:
    if value is None:
        return ""
    return format(value, form)


def _table(comparison: Record) -> str:
    header = ["Method", "Answers", "Validation", "Test", "By seed", "Against SFT", "Answers won, lost"]
    header += ["Training tokens", "Final SFT term", "Final training RDA"]
    rows = [header]
    for name, metrics in comparison["methods"].items():
        title = name
        if name == comparison["chosen"]:
            title = f"**{name}**"
        by_seed = ""
        if name != UNTRAINED:
            by_seed = ", ".join(f"{100 * accuracy:.1f}" for accuracy in metrics["accuracy_by_seed"])
        against_sft = ["", ""]
        difference = metrics.get("against_sft")
        if difference:
            against_sft = [_points(difference), f"{difference['won']}, {difference['lost']}"]
        rows.append(
            [
                title,
                metrics["decode"],
                _shown(metrics["validation_accuracy"], ".1%"),
                _shown(metrics["accuracy"], ".1%"),
                by_seed,
                *against_sft,
                _shown(metrics["training_tokens"] or None, ","),
                _shown(metrics["final_sft_loss"] or None, ".2g"),
                _shown(metrics["final_training_rda"], ".0%"),
            ]
        )
    return markdown_table(rows)


def _notes(comparison: Record) -> str:
    methods = comparison["methods"]
    n_candidates = len(comparison["candidates"])
    notes = []
    if n_candidates > 1:
        notes.append(
            f"Beta was chosen among {n_candidates} on {comparison['validation_rows']:,} validation rows. "
            "The test figures of the others are for reading only: the best of several is partly luck."
        )
    unlike = [name for name in methods if name != SFT and methods[name]["against_sft"] is None]
    if unlike:
        notes.append(
            f"Not set against SFT, since they answered in another way: {', '.join(unlike)}. Ranking takes the "
            "likeliest class, and so is right more often than a free reply. `--decode free` gives one way for all."
        )
    untrained = methods[UNTRAINED]
    is_within_interval = untrained["against_sft"] and untrained["against_sft"]["high"] >= 0
    if is_within_interval or untrained["accuracy"] >= methods[SFT]["accuracy"]:
        notes.append("SFT is not clearly more accurate than the untrained model, so training may have done little.")
    loss = methods[comparison["chosen"]]["final_sft_loss"]
    if loss > _FITTED:
        notes.append(
            f"RAFT's SFT term ends at {loss:.2f}. A small beta acts mostly once that is near 0, "
            f"which takes more than these {comparison['steps']:,} steps, or a higher rate than {comparison['lr']:g}."
        )
    notes += map(as_markdown, comparison.get("warnings", ()))
    return "".join(f"- {note}\n" for note in notes)


def opening_page(comparison: Record) -> str:
    """Returns the start of report.md: the verdict, its cost, a line for each method, and what qualifies them."""
    parts = ["# Does RAFT help?\n", _verdict(comparison), _cost(comparison), _table(comparison), _notes(comparison)]
    return "\n".join(filter(None, parts))


def advice(comparison: Record, commands: str) -> str:
    """Returns which trained weights to use and why, followed by `commands`, which export and serve them."""
    method = comparison["recommended"]
    if comparison["verdict"] != "can't tell":
        reason = "which is the more accurate"
    elif comparison["methods"][comparison["chosen"]]["against_sft"]["mean"] == 0:
        reason = "which has as many test rows right as RAFT"
    else:
        reason = "which is ahead on the test rows, though that may be luck"
    # An indented block has no closing mark that a folder's name could hold.
    folder = textwrap.indent(comparison["trained"], "    ")
    commands = textwrap.indent(commands.strip(), "    ")
    return (
        f"## What to use\n\n{method}, {reason}. This is its first seed, since the best one is partly luck:\n\n"
        f"{folder}\n\nTo export and serve it:\n\n{commands}\n"
    )
