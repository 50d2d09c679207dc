"""What `bench` concludes from times that are given."""

import json

import pytest

from tgi_eagle.bench.advice import advice
from tgi_eagle.bench.caveats import caveats
from tgi_eagle.bench.comparison import Comparison, whole_request
from tgi_eagle.bench.report import table, write_json
from tgi_eagle.bench.results import Case, Result, Timed


def result(name, decoding_seconds, tokens=9, accepted=4, is_external=False, **usage):
    """A turn for each time, whose first token takes a second."""
    answers = [Timed("", tokens, -1, 0, last, 4, accepted, **usage) for last in decoding_seconds]
    return Result(name, [[answer] for answer in answers], is_external=is_external)


def case_of(seconds, *others, **options):
    plain = result("plain", [1] * len(seconds), prompt_tokens=100)
    return Case(1, None, [plain, result("speculate 3", seconds, **options), *others], len(seconds))


@pytest.mark.parametrize(
    ("ratio", "samples", "said"),
    [
        (1.26, [1.26], "1.26x (no spread)"),
        (1.26, [0.98, 1.3, 1.4, 1.3], "no difference (0.98-1.40)"),
        (1.1, [1.01, 1.2], "no difference (1.01-1.20)"),
        (1.1, [1.01, 1.2, 1.1, 1.1], "1.10x (1.01-1.20)"),
        (0.5, [0.45, 0.55], "0.50x (0.45-0.55)"),
    ],
)
def test_a_ratio_inside_its_spread_is_no_difference(ratio, samples, said):
    assert str(Comparison(ratio, samples)) == said


def test_rounds_are_paired_so_drift_cancels():
    ours, theirs = result("a", [1, 1, 3, 3]), result("b", [3, 3, 7, 7])
    assert whole_request(ours, theirs, rounds=2) == Comparison(2, [2, 2], "rounds")
    assert whole_request(ours, theirs, rounds=1) == Comparison(2, [2] * 4, "parts of one round")


@pytest.mark.parametrize(
    ("case", "said"),
    [
        (case_of([1, 1]), "Leave it off"),
        (case_of([0.5, 0.5], accepted=0), "Leave it off"),
        (case_of([0.5, 0.5]), "whole request 1.33x (1.33-1.33), decoding 2.00x (2.00-2.00)."),
        (case_of([0.5, 1.1]), "no difference beyond the noise"),
        (case_of([0.5, 0.5], accepted=1), "beyond 1.25x is noise"),
        (case_of([0, 0], tokens=1), "too short to time"),
    ],
)
def test_advice_leads_with_the_whole_request_and_may_be_against_speculation(case, said):
    assert said in advice(case)


def test_the_table_and_the_json_agree_on_no_difference(tmp_path):
    case = case_of([0.5, 1.1])
    _, speed, against, *_ = table(case).columns
    assert speed.header.startswith("Whole request")
    assert list(against.cells) == ["", "no diff.\n0.95-1.33"]
    write_json(tmp_path / "bench.json", {}, [case])
    results = json.loads((tmp_path / "bench.json").read_text())["cases"][0]["results"]
    assert results["speculate 3"]["against"]["plain"]["whole_request"]["is_different"] is False


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"cached_tokens": 0, "prompt_tokens": 101}, None),
        ({"cached_tokens": 40}, "took 40.0 tokens a prompt from its cache"),
        ({}, "does not say whether it reused"),
        ({"cached_tokens": 0, "tokens": 5}, "writes 5.0 tokens an answer, and plain 9.0"),
        ({"cached_tokens": 0, "prompt_tokens": 400}, "reads 400 tokens a prompt, and plain 100"),
    ],
)
def test_an_unfair_comparison_gets_a_note(answer, said):
    notes = caveats(case_of([1, 1], result("other", [1, 1], is_external=True, **answer)))
    assert [said in note for note in notes] == ([True] if said else [])


def test_a_shorter_answer_does_not_win_the_whole_request():
    case = case_of([1, 1], result("other", [0.25, 0.25], tokens=3, is_external=True))
    assert whole_request(case.results[2], case.results[0], case.rounds).ratio < 1
    assert "on answers of unlike length" in advice(case)
