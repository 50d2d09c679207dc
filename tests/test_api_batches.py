"""The Python API's streams and batches."""

import signal
from pathlib import Path

import pytest

from tests.support.checkpoints import chat_parts, picture
from tgi_eagle import api

LONG = {"max_new_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(zoo):
    return api.load(zoo.folder("qwen2_5_vl"), draft="lookup", speculate=3, max_batch_size=6)


@pytest.fixture(autouse=True)
def _leaves_no_request_behind(model):
    yield
    assert not model._engine.has_work


def during_steps(model, monkeypatch, action):
    """Calls `action` in every step, once the step's tokens exist and before they are returned."""
    step = model._engine.step

    def step_and_act():
        outputs = step()
        action(outputs)
        return outputs

    monkeypatch.setattr(model._engine, "step", step_and_act)


@pytest.mark.parametrize("seed", range(4))
def test_the_pieces_of_a_stream_add_up_to_the_answer(model, seed):
    """A random model's bytes are seldom whole characters, so some are held back to the end."""
    options = {"max_new_tokens": 30, "temperature": 1.5, "seed": seed, "stop": "e"}
    answer = model.generate("Go", **options)
    *earlier, last = pieces = list(model.stream("Go", **options))
    assert "".join(piece.text for piece in pieces) == answer.text
    assert [token for piece in pieces for token in piece.tokens] == answer.tokens
    assert (last.answer.text, last.finish_reason) == (answer.text, answer.finish_reason)
    assert not any(piece.finish_reason for piece in earlier)


def test_calls_that_interleave_keep_their_own_outputs(model):
    solo = [model.generate(chat, **LONG).text for chat in "abcd"]
    first, second = model.stream("a", **LONG), model.stream("b", **LONG)
    starts = next(first).text, next(second).text
    assert model.generate("c", **LONG).text == solo[2]
    assert model.generate_batch(["d"], **LONG)[0].text == solo[3]
    assert starts[1] + "".join(piece.text for piece in second) == solo[1]
    assert starts[0] + "".join(piece.text for piece in first) == solo[0]


def test_closing_or_dropping_a_stream_frees_its_request(model):
    for _ in model.stream("a", **LONG):
        assert model._engine.has_work
        break
    assert not model._engine.has_work
    next(stream := model.stream("a", **LONG))
    stream.close()
    model.stream("never started", **LONG)


def test_a_stream_may_be_collected_in_the_middle_of_a_step(model, monkeypatch):
    expected = model.generate("b", max_new_tokens=3).tokens
    garbage = [model.stream("a", **LONG)]
    next(garbage[0])
    during_steps(model, monkeypatch, lambda outputs: garbage.clear())
    assert model.generate("b", max_new_tokens=3).tokens == expected


def test_ctrl_c_in_a_batch_frees_it_and_spares_a_paused_stream(model, monkeypatch):
    expected = model.generate("a", **LONG).text
    stream = model.stream("a", **LONG)
    start = next(stream).text
    during_steps(model, monkeypatch, lambda outputs: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate_batch(["b", "c"], max_new_tokens=200, ignore_eos=True)
    finally:
        signal.signal(signal.SIGINT, handler)
    monkeypatch.undo()
    assert start + "".join(piece.text for piece in stream) == expected


def test_a_batch_gives_each_chats_solo_answer_and_each_bad_chats_error(zoo, model):
    chats = [chat_parts(seed % 3, seed) for seed in range(8)]
    bad = {1: [b"no picture"], 4: [Path("/no/such.png")], 7: "long " * 5000, 10: 5}
    mixed = list(chats)
    for place, chat in bad.items():
        mixed.insert(place, chat)
    for options in ({"temperature": 0.9, "seed": 3}, {}):
        answers = model.generate_batch(iter(mixed), max_new_tokens=10, **options)
        assert [place for place, answer in enumerate(answers) if answer.error] == list(bad)
        good = [answer for answer in answers if answer.finish_reason != "error"]
        for chat, answer in zip(chats, good, strict=True):
            solo = model.generate(chat, max_new_tokens=10, **options)
            assert (answer.text, answer.logprobs) == (solo.text, solo.logprobs)
    assert good[2].tokens == zoo.oracle("qwen2_5_vl").greedy(chats[2], 10)


def test_without_a_seed_each_chat_draws_its_own(model):
    answers = model.generate_batch(["a"] * 3, temperature=2, max_new_tokens=10, ignore_eos=True)
    assert len({tuple(answer.tokens) for answer in answers}) == 3


def test_a_batch_reads_chats_as_room_is_made_and_refills_beside_a_long_answer(model, monkeypatch):
    read, finished, under_way = [], [], []

    def chats():
        for number in range(12):
            read.append(number)
            yield [picture(number, (9, 9))] if number % 2 else str(number)

    def record(outputs):
        under_way.append(len(read) - len(finished))
        finished.extend(output for output in outputs if output.completion)

    during_steps(model, monkeypatch, record)
    model.generate_batch(chats(), max_new_tokens=3, ignore_eos=True)
    assert max(under_way) == 6

    finished.clear()
    model.generate_batch(["a"] * 12, per_chat=[LONG] + [{}] * 11, max_new_tokens=1)
    assert [len(output.completion.tokens) for output in finished] == [1] * 11 + [40]


def test_only_a_few_pictures_are_decoded_ahead_of_the_encoder(model, monkeypatch):
    read, started, ahead = [], set(), []

    def chats():
        for number in range(8):
            read.append(number)
            yield [picture(50 + number, (9, 9)), picture(70 + number, (9, 9))]

    def record(outputs):
        ahead.append(len(read) - len(started))
        started.update(output.request_id for output in outputs)

    during_steps(model, monkeypatch, record)
    model.generate_batch(chats(), max_new_tokens=2)
    assert (len(started), max(ahead)) == (8, 2)


@pytest.mark.parametrize("chats", ["text", 5, [api.Turn("system", "a"), api.Turn("user", "b")]])
def test_one_chat_is_not_taken_for_a_batch(model, chats):
    with pytest.raises(api.RequestError, match="`chats`"):
        model.generate_batch(chats)
