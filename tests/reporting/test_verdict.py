"""The verdict, on made-up results whose true effect is known."""

import functools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from evidence.verdict import GROUP_SIZES, found_shares, made_up
from raft_fast.errors import UserError
from raft_fast.reporting import paired
from raft_fast.reporting.paired import paired_difference
from raft_fast.reporting.verdict import Outcome, compare_outcomes
from raft_fast.reporting.verdict_page import advice, opening_page

N_TRIALS = 400
GROUPS = {name: sizes for name, sizes in GROUP_SIZES.items() if max(sizes) > 1}


@pytest.fixture(autouse=True)
def look_up_each_quantile_once(monkeypatch):
    monkeypatch.setattr(paired, "_critical_value", functools.cache(paired._critical_value))


@pytest.mark.parametrize(
    "noise",
    [
        {},
        {"seed_spread": 0.05},
        {"group_spread": 0.25},
        {"seed_spread": 0.02, "n_seeds": 5},
        {"sizes": [1] * 20, "shared": 0.95},
        {"sizes": GROUPS["40 in a long tail"], "group_spread": 0.2},
    ],
)
@pytest.mark.parametrize("effect", [0, 0.05])
def test_the_interval_holds_the_true_effect(effect, noise):
    rng = np.random.default_rng(0)
    found = [paired_difference(*made_up(rng, effect, **noise)) for _ in range(N_TRIALS)]
    n_missed = sum(not each.low <= effect <= each.high for each in found)
    assert n_missed <= stats.binom.ppf(0.99, N_TRIALS, 0.05)


@pytest.mark.parametrize("seeds", [{"n_seeds": 2}, {"n_seeds": 3}, {"n_seeds": 5, "seed_spread": 0.05}])
@pytest.mark.parametrize("sizes", GROUPS.values(), ids=GROUPS)
def test_grouped_rows_give_at_most_five_percent_false_findings(sizes, seeds):
    by_groups, by_rows = found_shares(N_TRIALS, 0, sizes, group_spread=0.25, **seeds)
    assert by_groups <= 0.05 < by_rows


@pytest.mark.parametrize("n_groups", [8, 12, 16])
def test_a_losing_kind_of_group_that_few_groups_often_lack_gives_few_false_findings(n_groups):
    by_groups, _ = found_shares(N_TRIALS, 0, [200] * n_groups, group_spread=0.3, losing_share=0.2)
    assert by_groups <= 0.05


@pytest.mark.parametrize(
    ("sizes", "effect", "verdict"),
    [([1] * 1000, 0.05, "better"), ([1] * 1000, -0.05, "worse"), (GROUPS["40 of 10"], 0.1, "better")],
)
def test_a_real_effect_is_found_with_the_usual_power(sizes, effect, verdict):
    rng = np.random.default_rng(0)
    verdicts = Counter(paired_difference(*made_up(rng, effect, sizes)).verdict for _ in range(N_TRIALS))
    assert verdicts[verdict] > 0.8 * N_TRIALS and verdicts.keys() <= {verdict, "can't tell"}


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("n_won", range(9))
def test_a_few_disagreements_count_as_in_mcnemars_exact_test(n_won, size):
    """The seeds agree, and so do the rows of a group, so neither adds anything."""
    groups = np.repeat(np.arange(100), size)
    difference = paired_difference([groups < n_won] * 3, [groups < 0] * 3, groups)
    assert (difference.verdict == "better") == (2 * 0.5**n_won < 0.05)
    assert difference.low < difference.mean == pytest.approx(n_won / 100)


def test_one_seed_or_one_group_gives_no_verdict():
    assert paired_difference([[True] * 100], [[False] * 100], range(100)).verdict == "can't tell"
    assert paired_difference([[True] * 100] * 3, [[False] * 100] * 3, [0] * 100).verdict == "can't tell"


SINGLE_ROWS = {str(row): row for row in range(100)}
RUN = {"validation_rows": 10, "steps": 20, "lr": 0.002}


def outcome(n_right, n_valid=0, likelihood=-1.0, tokens=100.0):
    rows = [
        {"id": str(row), "correct": row < n_right, "output": str(row < n_right), "output_tokens": 3}
        for row in range(100)
    ]
    validation = [{"correct": row < n_valid, "answer_logprob": likelihood} for row in range(10)]
    return Outcome(rows, validation, [{"examples_per_second": 200 / tokens, "tokens_per_second": 50, "sft_loss": 0.5}])


def against_sft(raft, groups=SINGLE_ROWS):
    outcomes = {"Untrained": [outcome(10)], "SFT": [outcome(50)] * 2, "RAFT": [raft] * 2}
    return compare_outcomes(outcomes, ["RAFT"], 4, groups) | RUN


def test_answers_are_paired_by_row_and_those_to_other_rows_are_refused():
    same = outcome(50)
    difference = against_sft(replace(same, test=same.test[::-1]))["methods"]["RAFT"]["against_sft"]
    assert (difference["won"], difference["lost"], difference["different"]) == (0, 0, 0)
    with pytest.raises(UserError, match="the predictions of RAFT are not for"):
        against_sft(replace(same, test=[same.test[1], *same.test[1:]]))


@pytest.mark.parametrize(
    ("n_right", "words"),
    [((55, 49), "only 2 seeds, and more test rows would do little"), ((52, 52), "more test rows would narrow")],
)
def test_the_advice_names_what_makes_the_interval_wide(n_right, words):
    outcomes = {"Untrained": [outcome(10)], "SFT": [outcome(50)] * 2, "RAFT": list(map(outcome, n_right))}
    assert words in opening_page(compare_outcomes(outcomes, ["RAFT"], 4, SINGLE_ROWS) | RUN)


def ranked(free):
    return replace(free, decode="ranked")


def test_only_answers_that_took_the_same_way_are_set_against_each_other():
    outcomes = {"Untrained": [outcome(10)], "SFT": [ranked(outcome(50))] * 2, "RAFT": [ranked(outcome(80))] * 2}
    results = compare_outcomes(outcomes, ["RAFT"], 4, SINGLE_ROWS)
    assert results["verdict"] == "better" and results["methods"]["Untrained"]["against_sft"] is None
    page = opening_page(results | RUN)
    assert "| Untrained | free | 0.0% | 10.0% |  |  |  |" in page and "| SFT | ranked |" in page
    assert "in another way: Untrained." in page

    outcomes["RAFT"] = [ranked(outcome(80)), outcome(80)]
    with pytest.raises(UserError, match="answered in different ways"):
        compare_outcomes(outcomes, ["RAFT"], 4, SINGLE_ROWS)


def test_one_group_that_is_won_is_no_finding_and_the_page_counts_the_groups():
    assert against_sft(outcome(60))["verdict"] == "better"
    page = opening_page(against_sft(outcome(60), {name: row // 10 for name, row in SINGLE_ROWS.items()}))
    assert "**Can't tell" in page and "over the 10 group(s) of the 100 test rows and 2 seeds" in page


@pytest.mark.parametrize(
    ("n_right", "words"),
    [
        (80, "RAFT, which is the more"),
        (51, "RAFT, which is ahead"),
        (50, "SFT, which has as"),
        (20, "SFT, which is the"),
    ],
)
def test_the_advice_names_the_more_accurate_method_and_keeps_a_path_as_text(n_right, words):
    text = advice(against_sft(outcome(n_right)) | {"trained": "```\n<b>"}, "raft-fast export")
    assert words in text and "\n    ```\n    <b>\n" in text


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [
        ((30, 6), (80, 5), ["**Worse:", "low has 30.0% right, and SFT 50.0%", "-20.0 points"]),
        ((30, 5), (80, 6), ["**Better:", "+30.0 points", "3.0 times the tokens", "(6 s a run against 2 s)"]),
        (
            (50, 5, -1),
            (80, 5, -2),
            ["**Can't tell:", "the very same answer", "ends at 0.50", "these 20 steps, or a higher rate than 0.002"],
        ),
    ],
)
def test_the_verdict_is_about_the_beta_that_the_validation_rows_chose(low, high, words):
    outcomes = {"Untrained": [outcome(10)], "SFT": [outcome(50)] * 2}
    outcomes |= {"low": [outcome(*low, tokens=300)] * 2, "high": [outcome(*high, tokens=300)] * 2}
    page = opening_page(compare_outcomes(outcomes, ["low", "high"], 4, SINGLE_ROWS) | RUN)
    assert page.split("\n\n")[1].startswith(words[0])
    assert [each for each in words if each not in page] == []
