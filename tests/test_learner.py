"""The learner's rounds and its judge, in the test's own process."""

import shutil
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.driving import random_draft
from tests.support.learning import QUICK, learning_shard
from tests.test_failed_writes import ROOM_FOR_A_CONFIG, ROOM_FOR_A_DRAFT, files_of_at_most
from tgi_eagle.core.options import ModelOptions, default_aux_layer_ids
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.config import HEAD
from tgi_eagle.drafts.kinds.dspark import MARKOV_OUTPUT
from tgi_eagle.layers.weights import Weights
from tgi_eagle.learn import duty_cycle, learner, rounds
from tgi_eagle.learn.folder import LearningFolder
from tgi_eagle.learn.judge import Judge
from tgi_eagle.learn.light_target import load_light_target
from tgi_eagle.learn.memory import training_bytes
from tgi_eagle.learn.messages import Incumbent, Job, Judged, Problem
from tgi_eagle.learn.schedule import Round, Schedule, is_held_out, plan_round
from tgi_eagle.learn.speed import CostModel
from tgi_eagle.learn.traffic import LOOKBACK, MAX_ANSWER_TOKENS
from tgi_eagle.learn.traffic_files import StoredSample, list_samples, read_sample
from tgi_eagle.train.features import Features
from tgi_eagle.train.settings import TrainSettings
from tgi_eagle.train.trainer import Trainer

BLOCK_KINDS = ["dflash", "dspark", "peagle"]
BRIEF = replace(QUICK, epochs=1, least_updates=6, least_held_out_tokens=1, most_held_out_tokens=32)


def served(zoo, family, folder, seeds, images=0, **changes):
    """The options, and the τ of serving those requests, whose traffic is then in the folder."""
    options = ModelOptions(str(zoo.folder(family)), backend="cpu", speculate=4, learn=str(folder))
    with learning_shard(options := replace(options, **changes)) as shard:
        return options, shard.serve(seeds, images)[1]


def read_traffic(folder):
    return [read_sample(folder / "traffic", each) for each in list_samples(folder / "traffic")]


def judge_for(options, target, light=None):
    layers = default_aux_layer_ids(len(target.spec.layers))
    return Judge(light or target, options, CostModel.of(target), layers, rest=lambda: None)


class Shard:
    """It promotes nothing."""

    def __init__(self, folder, target):
        self.folder, self._target = LearningFolder(folder), target
        self.problems, self.candidates = [], []

    def send(self, message):
        if isinstance(message, Problem):
            self.problems.append(message.text)
        elif isinstance(message, Judged):
            self.candidates.append(self.folder.read_candidate(self._target))

    def recv(self):
        return ""


@pytest.fixture(scope="module")
def traffic(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    return served(zoo, "llama", folder, range(100, 130))[0], folder


@pytest.fixture
def a_learner(zoo, traffic, tmp_path):
    target = zoo.target("llama")

    def make(name="learnt", draft=None, origin="origin", schedule=BRIEF, **changes):
        if not (folder := tmp_path / name).exists():
            shutil.copytree(traffic[1], folder)
        layers = default_aux_layer_ids(len(target.spec.layers))
        incumbent, costs = Incumbent(draft, draft is None, origin), CostModel.of(target)
        options = replace(traffic[0], **changes)
        job = Job(options, "llama", folder, layers, incumbent, costs, schedule, gpu_bytes=0)
        shard = Shard(folder, target)
        return learner.Learner(job, target, shard, duty_cycle.DutyCycle()), shard

    return make


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3", {"image_rows": "vision"}),
        ("qwen2_5_vl", {"image_rows": "vision"}),
        ("gemma3", {"drafter": "dspark"}),
    ],
    ids=str,
)
def test_a_target_without_layers_trains_and_judges_as_the_whole_one(
    zoo, tmp_path, monkeypatch, family, config
):
    options, _ = served(zoo, family, tmp_path, range(2), images=1, dtype="bfloat16")
    whole, samples, read, get = zoo.target(family), read_traffic(tmp_path), set(), Weights.get
    monkeypatch.setattr(Weights, "get", lambda s, n, *a, **k: read.add(n) or get(s, n, *a, **k))
    light = load_light_target(options, whole.backend, family)
    draft = random_draft(whole, **config)
    losses = [Trainer(draft, t, TrainSettings()).learn(samples, 64, 0, 0) for t in (whole, light)]
    assert losses[0] == losses[1]
    scores = [judge_for(options, whole, t).score(draft, samples) for t in (whole, light)]
    assert scores[0] == scores[1]
    assert read <= {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}


def test_the_judge_counts_what_the_server_does(zoo, tmp_path):
    target, trained = zoo.target("llama"), zoo.trained_draft("llama")
    options, live = served(zoo, "llama", tmp_path, range(8), draft=str(trained))
    draft, samples = load_draft(trained, target), read_traffic(tmp_path)
    score = judge_for(options, target).score(draft, samples)
    assert score.tokens_per_step == pytest.approx(live, rel=0.08)  # a sample lacks the last step
    assert 1 < score.speed < score.tokens_per_step / 1.16

    chain = judge_for(replace(options, tree="[[0]]", speculate=1), target).score(draft, samples)
    assert 1 < chain.tokens_per_step <= 2 < score.tokens_per_step
    auto = judge_for(replace(options, speculate=None), target)
    by_lookup, useless = auto.score(None, samples), auto.score(random_draft(target), samples)
    assert useless.tokens_per_step == pytest.approx(by_lookup.tokens_per_step, rel=0.05)
    assert useless.speed < by_lookup.speed < auto.score(draft, samples).speed


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_a_block_costs_one_pass_however_deep_its_tree(zoo, kind):
    target = zoo.target("llama")
    costs, eagle = CostModel.of(target), random_draft(target).config
    short, long = (random_draft(target, kind, block_size=size).config for size in (4, 16))
    assert costs.drafting(eagle, 3) == pytest.approx(3 * costs.drafting(eagle, 1))
    assert costs.drafting(short, 1) == pytest.approx(costs.drafting(eagle, 1), rel=0.3)
    assert costs.drafting(short, 3) < min(costs.drafting(eagle, 2), costs.drafting(long, 3))
    assert (costs.drafting(short, 3) > costs.drafting(short, 1)) == (kind == "dspark")


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_a_served_block_draft_learns_and_keeps_its_shape(zoo, a_learner, monkeypatch, kind):
    served = random_draft(zoo.target("llama"), kind, block_size=3)
    losses, learn = [], Trainer.learn
    monkeypatch.setattr(Trainer, "learn", lambda *a, **k: losses.append(learn(*a, **k)) or 0.0)
    new, shard = a_learner(draft=served)
    assert new.run_round()
    ((draft, _),) = shard.candidates
    assert (draft.config.kind, draft.config.lookback) == (kind, LOOKBACK)
    assert draft.config.block_size == 3
    assert losses[-1] < 0.95 * losses[0]


def test_a_markov_head_follows_the_vocabulary(zoo):
    draft, name = random_draft(zoo.target("llama"), "dspark"), f"{MARKOV_OUTPUT}.weight"
    token_ids = torch.cat([torch.tensor([0, 2]), draft.token_ids[2:]]).roll(1)
    rows = rounds.with_vocabulary(draft, token_ids).tensors[name].roll(-1, 0)
    assert torch.equal(rows[2:], draft.tensors[name][2:]) and not rows[:2].any()


@pytest.mark.parametrize("start", [None, {"drafter": "dspark", "block_size": 3}], ids=str)
def test_a_killed_learner_resumes_to_the_same_candidate(zoo, a_learner, monkeypatch, start):
    monkeypatch.setattr(rounds, "MAX_ANSWER_TOKENS", 12)  # so that a block's anchors are drawn
    a_learner = partial(a_learner, draft=start and random_draft(zoo.target("llama"), **start))
    whole, expected = a_learner("whole")
    assert whole.run_round()

    monkeypatch.setattr(learner, "_CHECKPOINT_SECONDS", -1)
    updates, update = [], rounds.Rounds.update

    def update_or_die(self):
        updates.append(self)
        if len(updates) == 4:
            raise KeyboardInterrupt
        update(self)

    monkeypatch.setattr(rounds.Rounds, "update", update_or_die)
    with pytest.raises(KeyboardInterrupt):
        a_learner()[0].run_round()
    resumed, shard = a_learner()
    assert resumed.run_round()
    assert shard.candidates[0][1] == expected.candidates[0][1]  # with the hash of its weights
    assert len(updates) <= BRIEF.least_updates + 1


def test_it_rests_without_gain_or_traffic_and_never_trains_on_held_out_subjects(
    a_learner, monkeypatch
):
    subjects, learn = set(), Trainer.learn

    def noting(self, samples, *arguments, **options):
        subjects.update(sample.subject for sample in samples)
        return learn(self, samples, *arguments, **options)

    monkeypatch.setattr(Trainer, "learn", noting)
    schedule = replace(BRIEF, learning_rate=0.0, least_gain=Schedule.least_gain)
    first, shard = a_learner(schedule=schedule)
    assert [first.run_round() for _ in range(3)] == [True, True, False]
    stored = list_samples(shard.folder.traffic)
    assert subjects == {each.subject for each in stored if not is_held_out(each)}
    assert len(subjects) < len(stored)
    assert not a_learner(schedule=schedule)[0].run_round()
    assert a_learner(schedule=schedule, origin="another draft")[0].run_round()


def test_a_full_disk_only_delays_a_candidate(a_learner):
    first, shard = a_learner()
    with files_of_at_most(ROOM_FOR_A_CONFIG):
        assert [first.run_round(), first.run_round()] == [False, False]
    assert len(first._scores) == 2  # lookup and one candidate, however often it is tried
    assert list(shard.folder.work.iterdir()) == []
    with files_of_at_most(ROOM_FOR_A_DRAFT):
        assert first.run_round()
    assert len(shard.candidates) == 1
    assert [text.split(":")[0] for text in shard.problems] == [
        "A candidate cannot be written, and waits",
        "The learner goes on without a checkpoint",
    ]


def test_traffic_with_nothing_held_out_is_reported_once(a_learner):
    one_sided, shard = a_learner(schedule=replace(BRIEF, least_new_tokens=64))
    for sample in filter(is_held_out, list_samples(shard.folder.traffic)):
        (shard.folder.traffic / sample.name).unlink()
    assert [one_sided.run_round(), one_sided.run_round()] == [False, False]
    assert len(shard.problems) == 1 and "more pictures or prompts" in shard.problems[0]


def test_the_rate_falls_to_zero_even_if_most_of_a_round_is_deleted():
    long = Round(list(range(100)), tokens=10_000)
    while len(long.queue) > 1:
        long.queue.pop()
        long.skip_deleted()
    assert long.rate_share(100) < 0.01


def test_a_damaged_checkpoint_and_damaged_samples_are_passed_over(a_learner):
    _, shard = a_learner()
    shard.folder.work.mkdir()
    shard.folder.checkpoint.write_bytes(b"not a checkpoint")
    for sample in [s for s in list_samples(shard.folder.traffic) if not is_held_out(s)][:3]:
        (shard.folder.traffic / sample.name).write_bytes(b"")
    second, shard = a_learner()
    assert second.run_round()
    assert "checkpoint is damaged" in shard.problems[0]


def test_a_borrowed_head_gets_the_traffics_vocabulary_and_an_own_one_keeps_its(zoo, a_learner):
    target = zoo.target("llama")
    borrowing = random_draft(target)
    owning = replace(borrowing, tensors=borrowing.tensors_with_head(target))
    coverage = []
    for name, start in (("borrowing", borrowing), ("owning", owning)):
        one, shard = a_learner(name, start)
        assert one.run_round()
        ((draft, _),) = shard.candidates
        used = torch.cat([s.tokens[s.answer_positions] for s in read_traffic(shard.folder.path)])
        coverage.append(torch.isin(used, draft.token_ids).float().mean())
    assert torch.equal(draft.token_ids, owning.token_ids)
    assert torch.equal(draft.tensors[HEAD], owning.tensors[HEAD])
    assert coverage[0] > 0.9 > coverage[1]


def test_rounds_grow_and_new_samples_are_sure_of_a_place():
    stored = [StoredSample(serial, "1", "", 0, 100, 0) for serial in range(5000)]

    def plan(seen, last_tokens=0, has_gained=False):
        return plan_round(Schedule(), stored, range(seen), last_tokens, has_gained, seed=0)

    first = plan(seen=0)
    assert first.tokens == pytest.approx(Schedule.first_round_tokens, abs=100)
    assert plan(5000, first.tokens, has_gained=True).tokens == 2 * first.tokens
    assert plan(seen=4600) is None
    assert set(plan(seen=4500).queue) > set(range(4500, 5000))


def test_a_busy_gpus_learner_rests_in_proportion_to_its_work(monkeypatch):
    times, waits = iter([0.0, 0.2, 5.0]), []
    monkeypatch.setattr(duty_cycle, "time", type("Clock", (), {"monotonic": times.__next__}))
    duty = duty_cycle.DutyCycle()
    monkeypatch.setattr(duty.is_idle, "wait", waits.append)
    duty.rest()
    assert 0.2 / (0.2 + waits[0]) == pytest.approx(duty_cycle.DUTY)


def test_a_long_block_gets_smaller_batches_and_other_anchors_in_each_pass(
    zoo, a_learner, monkeypatch
):
    updates = []

    def noting(self, samples, batch_tokens, learning_rate, update):
        updates.append((len(samples), update))
        return 0.0

    monkeypatch.setattr(Trainer, "learn", noting)
    draft = random_draft(zoo.target("llama"), "dflash", block_size=64)
    assert rounds.anchor_limits(draft.config) == (24, 48)
    assert a_learner(draft=draft, schedule=replace(BRIEF, least_updates=1))[0].run_round()
    sizes, seeds = zip(*updates, strict=True)
    assert max(sizes) == 2 and len(set(seeds)) == len(seeds)


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are made under it."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def blank_sample(width, answer_tokens):
    rows, nothing = LOOKBACK + answer_tokens, torch.empty(0, dtype=torch.int64)
    positions = torch.arange(rows)
    aux, final = torch.ones(rows, 3 * width).bfloat16(), torch.ones(rows, width).bfloat16()
    return Features(
        positions % 7,
        positions.expand(3, -1),
        positions[LOOKBACK:],
        nothing,
        nothing,
        aux,
        final,
        "0",
    )


def largest_batch(width, anchors):
    lengths = [1] * 10 + [anchors - 11, MAX_ANSWER_TOKENS, MAX_ANSWER_TOKENS]
    return [blank_sample(width, length) for length in lengths]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"drafter": "dspark", "block_size": 16, "windows": (None, None)},
        {"drafter": "peagle", "block_size": 5},
    ],
    ids=str,
)
def test_the_largest_batch_fits_the_memory_that_a_gpu_sets_aside(zoo, config):
    target = zoo.target("llama")
    draft = random_draft(target, **config)
    anchors, _ = rounds.anchor_limits(draft.config)
    batch = largest_batch(target.spec.hidden_size, anchors)
    settings = TrainSettings(mixed_precision=True, anchors=anchors)
    with PeakBytes() as memory:
        Trainer(draft, target, settings).learn(batch, 1536, 0.01, 0)
    assert memory.peak < training_bytes(draft.config) < 2 * memory.peak
