"""The sampling kernels and their host side, against the host's `Sampler`."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests.support.gpu import PLACES, HostReads, cuda_backend
from tgi_eagle.backends.cuda.kernels import sampling, truncation
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine import device_sampler
from tgi_eagle.engine.device_sampler import is_final, read_outcomes, sampling_inputs
from tgi_eagle.engine.grammar import Constraint
from tgi_eagle.engine.request import Request, SamplingParams, Watermark
from tgi_eagle.engine.sampling import NO_TOKEN, Choice, MinTokens, Sampler
from tgi_eagle.engine.sequence import Sequence

EOS = 2
PROMPT = [3, 5, 5, 9, 5, 0]
FIRST_WORD = 3
PENALTIES = {
    "repetition_penalty": 1.25,
    "tgi_frequency_penalty": 0.8,
    "frequency_penalty": 0.3,
    "presence_penalty": -0.2,
}
SETTINGS = [
    {},
    {"do_sample": True},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_k": 2**40},
    {"top_p": 0.3},
    {"top_p": 0.97, "temperature": 0.7},
    {"top_p": 1e-60},
    {"typical_p": 0.4},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"min_p": 0.01, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.2, "top_k": 200, "top_p": 0.7},
    {"temperature": 1.4, "top_k": 90, "top_p": 0.9, "typical_p": 0.8, **PENALTIES},
]


class Letters:
    """A vocabulary of any size, in which every token is spelt alike."""

    special_ids = frozenset()

    def decode(self, tokens):
        return "x" * len(tokens)


class ScriptedWorker:
    """In place of a grammar's process. It gives these masks in turn, and fails at a None."""

    def __init__(self, masks):
        self.masks, self.is_late = list(masks), False

    def fork(self):
        return ScriptedWorker(self.masks)

    def ask(self, *_):
        pass

    def has_replied(self, within_seconds):
        return within_seconds > 0 or not self.is_late

    def reply(self):
        if (allowed := self.masks.pop(0)) is None:
            raise RequestError("the grammar broke")
        return bytearray(np.packbits(allowed, bitorder="little").tobytes())


def scripted_grammar(masks):
    worker = ScriptedWorker(masks)
    return Constraint(worker, worker.reply(), frozenset([EOS]))


def make_sequence(backend, vocab_size, settings, prompt=PROMPT, answer=(), **options):
    spec, prompt = SimpleNamespace(vocab_size=vocab_size), SimpleNamespace(tokens=prompt)
    target = SimpleNamespace(backend=backend, spec=spec, eos_token_ids=frozenset([EOS]))
    request = Request(prompt, 100, SamplingParams(**settings), **options)
    sequence = Sequence(0, request, 0, target, Letters())
    for token in answer:
        sequence.emit([Choice(token, 0.0, [])], 0)
    return sequence


def run_step(backend, sequences, trees, logits):
    """Each tree is followed by a row of padding. Returns the outcomes, and the logits after."""
    rows, real = [], []
    for owner, (sequence, tree) in enumerate(zip(sequences, trees, strict=True)):
        first = len(rows)
        for node, token in enumerate(tree.tokens):
            parent = first + tree.parents[node] if node else -1
            rows.append((token, parent, owner, len(sequence.tokens) - 1 + tree.depth(node)))
        real += range(first, len(rows))
        rows.append((0, -1, -1, -1))
    settings, history = sampling_inputs(sequences, FIRST_WORD)
    history = np.concatenate([np.full(FIRST_WORD, -1), history])
    padded = torch.full((len(rows), logits.shape[1]), math.nan)
    padded[real] = logits
    inputs = [padded, *torch.tensor(rows).T, torch.from_numpy(settings), torch.from_numpy(history)]
    inputs = [backend.upload(tensor) for tensor in inputs]
    with HostReads() as reads:
        choices = sampling.sample(*inputs).cpu()
    assert not reads.calls and choices.isfinite().all()
    after, sizes = inputs[0][real], [len(tree) for tree in trees]
    return read_outcomes(sequences, sizes, choices[real].numpy(), after, backend), after.cpu()


def choose_at_roots(backend, sequences, logits):
    trees = [Tree(sequence.tokens[-1]) for sequence in sequences]
    return [own[0] for own in run_step(backend, sequences, trees, logits)[0]]


def host_choice(sequence, logits, path=(), top_n=None):
    request = sequence.request
    top_n = top_n or request.top_n_tokens
    min_tokens = MinTokens(request.min_tokens, request.stop_token_ids | {EOS})
    sampler = Sampler(request.sampling, request.prompt.tokens, top_n, min_tokens=min_tokens)
    for token in [*(token.id for token in sequence.answer), *path]:
        sampler.choose(Choice(token, 0.0, []))
    return sampler.choose(logits)


def assert_same_choice(ours, theirs):
    ours, theirs = ([(c.token, c.logprob), *c.top] for c in (ours, theirs))
    assert [token for token, _ in ours] == [token for token, _ in theirs]
    assert [p for _, p in ours] == pytest.approx([p for _, p in theirs], abs=2e-5, rel=1e-6)


def random_logits(rows, vocab_size, seed=0):
    return 3 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(params=PLACES)
def backend(request):
    return cuda_backend(request.param)


@pytest.fixture
def small_blocks(monkeypatch):
    """A vocabulary of 300 then spans two blocks and three tiles, and may overflow its list."""
    for name, size in (("_SCAN_BLOCK", 256), ("_TILE", 128), ("_MAX_CANDIDATES", 256)):
        monkeypatch.setattr(sampling, name, size)


def check_settings(backend, vocab_size, all_settings, seed=0):
    logits = random_logits(len(all_settings), vocab_size, seed)
    logits[:, PROMPT] += 5
    sequences = [
        make_sequence(
            backend, vocab_size, {"seed": 2**64 - 1 - seed - n, **settings}, top_n_tokens=n % 4
        )
        for n, settings in enumerate(all_settings)
    ]
    choices = choose_at_roots(backend, sequences, logits)
    for choice, sequence, row in zip(choices, sequences, logits, strict=True):
        # PyTorch's float32 softmax drifts over a real vocabulary.
        assert_same_choice(choice, host_choice(sequence, row.double()))


def test_a_batch_of_all_settings_gets_the_hosts_choices(backend, small_blocks):
    check_settings(backend, 300, SETTINGS)


def test_a_vocabulary_of_several_blocks(backend):
    check_settings(backend, 5001, [SETTINGS[n] for n in (0, 2, 6, 13)])


@pytest.mark.gpu
@pytest.mark.parametrize("vocab_size", [50_257, 128_256, 262_208])
def test_real_vocabularies(vocab_size):
    # In a nucleus of thousands, the rounding of the sum would decide about the last token.
    sharp = [each for each in SETTINGS if each.get("top_p") != 0.97 and each != {"typical_p": 0.4}]
    check_settings(cuda_backend("gpu"), vocab_size, sharp)


@pytest.mark.interpreted
@pytest.mark.parametrize("settings", [{"top_k": 20}, {"top_p": 0.6}], ids=str)
def test_a_search_makes_few_passes_over_few_tokens(settings, monkeypatch):
    backend, load, counts = cuda_backend("cpu"), truncation._load, []

    def counting_load(candidates, *arguments):
        counts.append(int(candidates[2].handle.data.item()))
        return load(candidates, *arguments)

    monkeypatch.setattr(truncation, "_load", counting_load)
    choose_at_roots(backend, [make_sequence(backend, 8000, settings)], random_logits(1, 8000))
    assert 1 < len(counts) <= 14 and max(counts) <= 40


def test_likely_tokens_that_share_a_group_are_all_found(backend):
    logits = random_logits(1, 2000).repeat(2, 1)
    logits[:, 64:96] += 12
    sequences = [
        make_sequence(backend, 2000, settings, top_n_tokens=20)
        for settings in ({"top_p": 0.999}, {"top_k": 25})
    ]
    for choice, sequence in zip(
        choose_at_roots(backend, sequences, logits), sequences, strict=True
    ):
        assert_same_choice(choice, host_choice(sequence, logits[0]))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, [250, 7, 40, 41, 299]),  # all that tie with the second
        ({"top_p": 0.6}, [250, 7, 40]),  # as many as it takes, from the lowest id
        ({"typical_p": 0.2}, [7, 40]),
        ({"min_p": 0.5}, [250, 7, 40, 41, 299]),
    ],
    ids=str,
)
def test_ties_at_a_cut(backend, settings, kept):
    logits = torch.full((1, 300), -20.0)
    logits[0, [7, 40, 41, 299]], logits[0, 250] = 1.0, 1.6875
    sequence = make_sequence(backend, 300, settings, top_n_tokens=6)
    (choice,), theirs = (
        choose_at_roots(backend, [sequence], logits),
        host_choice(sequence, logits[0]),
    )
    assert [token for token, _ in choice.top] == kept
    assert choice.logprob == dict(choice.top)[choice.token]
    assert [p for _, p in choice.top] == pytest.approx([p for _, p in theirs.top], abs=1e-6)


def test_the_first_of_equals_is_greedy(backend, small_blocks):
    logits = torch.zeros(2, 300)
    logits[0, [70, 71, 299]], logits[1, :10] = 1.0, -0.0
    sequences = [make_sequence(backend, 300, {}, top_n_tokens=2) for _ in logits]
    choices = choose_at_roots(backend, sequences, logits)
    assert [[c.token, *dict(c.top)] for c in choices] == [[70, 70, 71], [0, 0, 1]]


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_extreme_temperatures(backend):
    extremes = [{"temperature": t, **rest} for t in (1e-40, 1e40) for rest in ({}, {"top_k": 3})]
    check_settings(backend, 100, extremes)


def test_logits_that_are_not_finite_give_no_token(backend, small_blocks):
    logits = random_logits(4, 300)
    logits[0, 299], logits[1, 0], logits[2], logits[3, :290] = (
        math.nan,
        math.inf,
        -math.inf,
        -math.inf,
    )
    for settings in ({}, {"top_p": 0.9}):
        sequences = [make_sequence(backend, 300, settings, top_n_tokens=12) for _ in logits]
        *broken, masked = choose_at_roots(backend, sequences, logits)
        assert [choice.token for choice in broken] == [NO_TOKEN] * 3
        assert_same_choice(masked, host_choice(sequences[3], logits[3]))


def check_trees(backend, sequences, trees, logits):
    """The logits are penalised in place, which shows every token's penalty."""
    outcomes, after = run_step(backend, sequences, trees, logits)
    rows, vocab_size = zip(logits, after, strict=True), logits.shape[1]
    for sequence, tree, own in zip(sequences, trees, outcomes, strict=True):
        for node, nodes in enumerate(tree.paths):
            (before, penalized), path = next(rows), [tree.tokens[each] for each in nodes]
            assert_same_choice(own[node], host_choice(sequence, before, path))
            expected = dict(host_choice(sequence, before, path, top_n=vocab_size).top)
            assert penalized.log_softmax(0).tolist() == pytest.approx(
                [expected.get(token, -math.inf) for token in range(vocab_size)], abs=2e-5
            )


def test_each_node_of_a_tree_has_the_history_of_its_path(backend):
    cases = [
        ({**PENALTIES, "logit_bias": {1: -2.0, 5: 3.5, EOS: 9.0}}, [7, 5, 7], {"min_tokens": 5}),
        ({"presence_penalty": 1.5, "do_sample": True}, [], {}),
        ({}, [4], {"min_tokens": 2, "stop_token_ids": frozenset([6, 500])}),
    ]
    sequences = [make_sequence(backend, 10, s, answer=answer, **o) for s, answer, o in cases]
    trees = [Tree(sequence.tokens[-1]) for sequence in sequences]
    for parent, token in [(0, 7), (0, 8), (2, 8), (3, 0), (4, 8), (1, 9)]:
        trees[0].add(parent, token)
    for tree in trees[1:]:
        tree.add(tree.add(0, 5), 4)
    check_trees(backend, sequences, trees, random_logits(sum(map(len, trees)), 10))


def test_a_long_history_that_grows_between_steps(backend):
    rng = random.Random(0)
    biases = {token: rng.uniform(-2, 2) for token in rng.sample(range(3000), 1100)}
    sequence = make_sequence(
        backend,
        3000,
        {**PENALTIES, "logit_bias": biases},
        prompt=rng.choices(range(10, 2990), k=2500),
        min_tokens=50,
        stop_token_ids=frozenset(range(100, 1300)),
    )
    for step in range(2):
        tree = Tree(sequence.tokens[-1])
        for token in (2999 - step, min(sequence.tokens), max(sequence.tokens)):
            tree.add(len(tree) - 1, token)
        check_trees(backend, [sequence], [tree], random_logits(len(tree), 3000, step))
        for token in (5, 2995, 2000, 5):
            sequence.emit([Choice(token, 0.0, [])], 0)


def test_stop_ids_are_chosen_if_there_is_nothing_else(backend):
    options = {"min_tokens": 3, "stop_token_ids": frozenset(range(10))}
    sequence, logits = make_sequence(backend, 10, {}, **options), random_logits(1, 10)
    assert choose_at_roots(backend, [sequence], logits)[0].token == logits.argmax()


def test_plain_requests_send_no_history(backend):
    sequences = [make_sequence(backend, 10, {"top_k": 3}, answer=[4], min_tokens=n) for n in (0, 1)]
    assert sampling_inputs(sequences, 0)[1].shape == (0,)
    assert [part.shape for part in sampling_inputs([], 0)] == [(0, sampling.SETTINGS), (0,)]


def emit_chain(sequence, outcomes, nodes):
    """As if the draft had guessed right at every node."""
    for node in range(nodes):
        if sequence.emit(outcomes, node) is None:
            break
    return [
        (token.id, token.logprob, [(t.id, t.logprob) for t in token.top])
        for token in sequence.answer
    ]


def chain(sequence, nodes):
    tree = Tree(sequence.tokens[-1])
    for node in range(nodes - 1):
        tree.add(node, 0)
    return tree


def test_grammars_watermarks_and_a_wide_top_n_get_the_hosts_answers(backend, monkeypatch):
    masks = np.random.default_rng(0).random((4, 333)) < 0.3  # a tokenizer may have more tokens
    masks[:, EOS] = True
    only_eos = (np.arange(333) == EOS) | (np.arange(333) >= 300)
    eager = {"logit_bias": {EOS: 50.0}, "top_p": 0.9, **PENALTIES}
    cases = [
        ({"do_sample": True}, {"grammar": scripted_grammar(masks), "top_n_tokens": 3}),
        (eager, {"grammar": scripted_grammar([*masks[:2], only_eos]), "min_tokens": 9}),
        ({"watermark": Watermark(0.5, 2.0), **PENALTIES}, {"grammar": scripted_grammar(masks)}),
        (PENALTIES, {"top_n_tokens": 21}),
    ]
    ours, theirs = (
        [make_sequence(backend, 300, s, output_logits=True, **o) for s, o in cases] for _ in "ab"
    )
    assert not any(map(is_final, ours))
    launches = []
    monkeypatch.setattr(
        device_sampler, "sample", lambda *a: launches.append(len(a[0])) or sampling.sample(*a)
    )
    logits = random_logits(12, 300)
    outcomes, after = run_step(backend, ours, [chain(each, 3) for each in ours], logits)
    assert torch.equal(after, logits) and launches == [2]
    for mine, own, reference, rows in zip(ours, outcomes, theirs, logits.split(3), strict=True):
        pairs = zip(emit_chain(mine, own, 3), emit_chain(reference, rows, 3), strict=True)
        for choice, expected in pairs:
            assert_same_choice(Choice(*choice), Choice(*expected))
    assert launches == [2, 1, 1, 1, 1]
    assert [token.id == EOS for token in ours[1].answer] == [False, False, True]
    assert [len(sequence.logits) for sequence in ours] == [0, 0, 3, 3]


def test_a_mask_that_is_late_or_fails_holds_up_no_other_root(backend):
    odd, even = (np.arange(64) % 2 == n for n in (1, 0))
    late, failing, usual = sequences = [
        make_sequence(backend, 64, {}, answer=[7], grammar=scripted_grammar([odd, then, odd]))
        for then in (even, None, odd)
    ]
    late.sampler.grammar._worker.is_late = True
    logits = random_logits(3, 64)
    outcomes, _ = run_step(backend, sequences, [chain(each, 1) for each in sequences], logits)
    assert [sequence.emit(own, 0) for sequence, own in zip(sequences, outcomes, strict=True)] == [
        2 * logits[0, ::2].argmax(),
        None,
        2 * logits[2, 1::2].argmax() + 1,
    ]
    assert [each.error for each in (late, failing, usual)] == [None, "the grammar broke", None]
