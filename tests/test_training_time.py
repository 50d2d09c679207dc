"""How a run spends its time, and what it tells the user. The clocks here are made up."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.checkpoints import picture
from tests.support.gpu import PLACES, cuda_target
from tests.support.zoo import openai_messages
from tests.test_training import QUICK, SHORT, a_run, captured, dataset, interrupting, prompts
from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.engine.replay import Recording
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train import budget, engines, loop, state_recorder
from tgi_eagle.train.budget import Budget, LearningCost
from tgi_eagle.train.capture import Capturer, Task
from tgi_eagle.train.corpus import Corpus
from tgi_eagle.train.engines import Speculation
from tgi_eagle.train.evaluator import Evaluator
from tgi_eagle.train.expectation import MEASURED, expected_tokens_per_step
from tgi_eagle.train.forecast import Forecast
from tgi_eagle.train.report import TrainReport
from tgi_eagle.train.settings import no_progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def tasks_of(data):
    return [Task(number, row, row.digests()[1], number) for number, row in enumerate(data)]


def questions(tmp_path, pictures):
    chats = [openai_messages([picture(n), f"Question {i}?"]) for i, n in enumerate(pictures)]
    return tasks_of(dataset(tmp_path, chats))


def assert_states_are_a_whole_pass(target, features, **tolerance):
    layers = SHORT.aux_layer_ids(target.spec)
    ((_, aux),) = hidden_states(target, [features.as_prompt(target)], layers)
    torch.testing.assert_close(features.aux.float(), aux.float().cpu(), **tolerance)


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
@pytest.mark.parametrize("hardship", [None, "forgotten prefixes", "preemption"])
def test_a_reused_prefix_changes_no_bit_of_the_features(
    zoo, tmp_path, monkeypatch, family, hardship
):
    target, tasks = zoo.target(family), questions(tmp_path, [0, 0, 0, 1, 1, 0])
    alone = [next(Capturer(target, SHORT, Skips()).capture([task]))[1] for task in tasks]
    target.input_processor.image_cache.clear()
    passes = []
    monkeypatch.setattr(
        state_recorder, "hidden_states", lambda *given: passes.append(1) or hidden_states(*given)
    )
    if hardship == "forgotten prefixes":
        monkeypatch.setattr(state_recorder, "_KEPT_AFTER_THEIR_END", 0)
        monkeypatch.setattr(engines, "_CPU_BATCH", 1)
    if hardship == "preemption":
        room = max(len(features.tokens) for features in alone) + 40
        monkeypatch.setattr(engines, "default_cache_tokens", lambda *_: room)
    capturer = Capturer(target, SHORT, Skips(strict=True))
    together = {task.number: features for task, features in capturer.capture(tasks)}
    for number, features in enumerate(alone):
        torch.testing.assert_close(
            *({**vars(each), "subject": 0} for each in (together[number], features)), atol=0, rtol=0
        )
    statistics = capturer._engine.statistics
    assert statistics.reused_prompt_tokens >= 3 * 15
    assert bool(statistics.preemptions) == (hardship == "preemption")
    if hardship != "preemption":
        assert bool(passes) == (hardship == "forgotten prefixes")


def speculating(target, draft):
    capturer = Capturer(target, SHORT, Skips(), Speculation(draft))
    assert capturer._engine.head.planner is not None
    capturer._engine.head.planner = None  # it follows the clock
    capturer._engine.limits = replace(capturer._engine.limits, speculate=5)
    return capturer


def test_a_draft_at_hand_changes_no_bit_of_the_features(zoo, tmp_path):
    target, tasks = zoo.target("llama"), tasks_of(prompts(tmp_path, count=6))
    capturer = speculating(target, load_draft(zoo.trained_draft("llama"), target))
    plain, drafted = (
        {task.number: {**vars(features), "subject": 0} for task, features in each.capture(tasks)}
        for each in (Capturer(target, SHORT, Skips()), capturer)
    )
    torch.testing.assert_close(drafted, plain, atol=0, rtol=0)
    assert capturer._engine.statistics.text_trees.tokens_per_step > 1.2


@pytest.mark.parametrize("place", PLACES)
def test_a_gpu_captures_under_the_planner_with_reused_prefixes(zoo, tmp_path, monkeypatch, place):
    if place != "gpu":  # the doubles are slow
        monkeypatch.setattr(engines, "default_graph_sizes", lambda most: ())
        monkeypatch.setattr(engines, "create_planner", lambda *_: None)
        monkeypatch.setattr(engines, "AUTO_SPECULATE", 2)
    target = cuda_target(zoo, "llama", place)
    chats = [openai_messages([f"One beginning for all {n}"]) for n in range(2)]
    monkeypatch.setattr(engines, "_GPU_BATCH", 1)
    speculation = Speculation(load_draft(zoo.trained_draft("llama"), target))
    capturer = Capturer(target, replace(SHORT, max_new_tokens=5), Skips(), speculation)
    samples = [features for _, features in capturer.capture(tasks_of(dataset(tmp_path, chats)))]
    assert len(samples) == 2
    assert capturer._engine.statistics.reused_prompt_tokens
    for features in samples:
        assert_states_are_a_whole_pass(zoo.target("llama"), features, atol=0.02, rtol=0.02)


def test_the_evaluator_measures_what_a_second_pass_would_and_knows_its_rivals(zoo, tmp_path):
    target = zoo.target("llama")
    draft = load_draft(zoo.trained_draft("llama"), target)
    corpus = Corpus(captured(target, prompts(tmp_path, count=25), tmp_path / "features"), target)
    evaluator = Evaluator(target, corpus, (1,), NEVER, Speculation(draft, "the old draft"))
    score = evaluator.tokens_per_step(draft, 5)
    assert evaluator.best_rival(5) == ("the old draft", score)
    evaluator.recordings = [
        Recording.make(
            target, each.prompt, each.tokens[len(each.prompt.tokens) :], draft.config.aux_layer_ids
        )
        for each in evaluator.recordings
    ]
    assert evaluator.tokens_per_step(draft, 5) == score > 1.3
    assert Evaluator(target, corpus, (1,), NEVER).best_rival(5)[0] == "lookup"


@pytest.mark.parametrize(("late", "is_whole"), [(61, True), (66, False)])
def test_answers_under_way_end_when_the_time_does_or_are_kept_in_part(
    zoo, tmp_path, clock, monkeypatch, late, is_whole
):
    def step():
        clock.now = late

    monkeypatch.setattr(engines, "_CPU_BATCH", 3)
    target, tasks = zoo.target("llama"), tasks_of(prompts(tmp_path, count=9))
    whole = {t.number: f.tokens for t, f in Capturer(target, SHORT, Skips()).capture(tasks[:3])}
    stopped = Capturer(target, SHORT, Skips()).capture(
        tasks, Budget(Deadline(100), started=0), step
    )
    kept = {task.number: features.tokens for task, features in stopped}
    assert kept.keys() == whole.keys()
    assert all(torch.equal(kept[n], whole[n][: len(kept[n])]) for n in kept)
    assert all(len(kept[n]) == len(whole[n]) for n in kept) == is_whole


def test_dearer_answers_get_more_of_the_time_and_earlier_ones_count(clock):
    def share(tokens, most_epochs=12, **counts):
        cost = LearningCost(0.001, most_epochs)
        return Budget(Deadline(1000), cost, 0, tokens, **counts).answering_seconds / 1000

    clock.now = 10
    assert share(10_000) == pytest.approx(1 / 4)  # three epochs, each at an answer's cost
    assert share(2_500) == pytest.approx(4 / 10)  # six, at a quarter
    assert share(10_000, most_epochs=1) == pytest.approx(1 / 2)
    assert share(10_000, earlier_tokens=1e6 / 6) == pytest.approx(1 / 8)
    assert (share(10**7), share(1)) == (0.15, 0.6)
    assert not Budget(NEVER, None, 0, 1).is_spent


def test_a_time_limit_allows_more_epochs_which_a_resumed_run_keeps(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    target, data = zoo.target("llama"), prompts(tmp_path, count=1)
    settings, timed = replace(QUICK, epochs=None), {"deadline": Deadline.after(1e6)}
    assert a_run(target, tmp_path, settings).from_data(data, SHORT).epochs == 6
    stopped = a_run(target, tmp_path, settings, progress=interrupting("Learning"), **timed)
    with pytest.raises(KeyboardInterrupt):
        stopped.from_data(data, SHORT)
    assert a_run(target, tmp_path, settings).from_data(data, SHORT).epochs == 12
    assert a_run(target, tmp_path, QUICK, **timed).from_data(data, SHORT).epochs == QUICK.epochs


def test_the_forecast_comes_early_and_again_only_if_it_was_wrong(tmp_path, clock):
    told, spent = [], Budget(Deadline(2000), started=0)  # 1,200 seconds for answering
    forecast = Forecast(tmp_path, spent, 20_000, 0, 1, no_progress, told.append, True)
    for clock.now, spent.tokens, spent.tower_seconds, count in (
        (29, 290, 0, 0),
        (30, 300, 27, 1),
        (60, 3_300, 27, 2),
        (120, 9_000, 27, 2),
    ):
        forecast.show()
        assert len(told) == count
    assert "about 12,000 tokens" in told[0]
    assert "too few: give it more time" in told[0]
    assert "Pictures take 90% of the time" in told[0]
    assert "about 120,000 tokens" in told[1]
    assert f"roughly {expected_tokens_per_step(117_300):.1f} tokens a step" in told[1]
    assert told[1].endswith("--speculate 7.")


def test_the_expectation_passes_through_its_measurements():
    for tokens, measured in MEASURED:
        assert expected_tokens_per_step(tokens) == pytest.approx(measured)
    (fewer, low), (more, high) = MEASURED[:2]
    assert expected_tokens_per_step((fewer * more) ** 0.5) == pytest.approx((low + high) / 2)
    assert (expected_tokens_per_step(0), expected_tokens_per_step(1e12)) == (low, MEASURED[-1][1])


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, []),
        ({"answer_tokens": 1000}, ["too little data", "More."]),
        ({"answer_tokens": 1000, "is_new_draft": False}, []),
        ({"tokens_per_step": 1.16}, ["no better than having no draft", "More."]),
        ({"rival_tokens_per_step": 2.5}, ["no better than lookup", "More."]),
        ({"epochs": 0.4}, ["time for only 40%"]),
    ],
)
def test_the_report_owns_up(changes, said):
    report = TrainReport(900, 90_000, 500, 2.0, 30, 2.1, 0.95, 6, "lookup", 1.05)
    rest = replace(report, **changes).describe(Path("out"), 7, "More.").splitlines()[2:]
    assert all(words in " ".join(rest) for words in said)
    assert bool(rest) == bool(said)


def test_a_timed_run_learns_from_what_the_disk_had_room_for(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "_CPU_BATCH", 2)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    said, data = [], prompts(tmp_path, count=30)
    run = a_run(zoo.target("llama"), tmp_path, deadline=Deadline.after(10**6), tell=said.append)
    report = run.from_data(data, SHORT)
    assert 0 < report.answers < 10 and any("nearly full" in text for text in said)
