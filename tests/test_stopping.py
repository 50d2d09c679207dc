"""Stops, limits and streamed text, when one step emits many tokens."""

from itertools import repeat
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from router_adapter.jobs import Token, Update
from router_adapter.routes.stops import StopFilter
from tests.support.checkpoints import EOS_IDS, TOKEN
from tests.support.driving import add, finish, make_engine
from tests.support.scripted import ScriptedDrafter
from tgi_eagle.engine.detokenizer import IncrementalDetokenizer, Vocabulary
from tgi_eagle.engine.request import FinishReason, Request
from tgi_eagle.inputs.prompt import Prompt

PROMPT = Prompt([TOKEN["a"]])


def forced(engine, tokens, **options):
    """A sequence whose target always prefers the next of `tokens`."""
    sequence = add(engine, Request(PROMPT, **options))
    emit, choices = sequence.emit, torch.eye(len(TOKEN))[tokens]
    sequence.emit = lambda outcomes, node: emit(choices, len(sequence.answer))
    finish(engine, sequence)
    return sequence


@pytest.fixture
def speak(zoo):
    """Has the model say something, with a draft that is right for `depth` tokens a step."""
    target = zoo.target("llama")

    def speak(text, depth=6, max_new_tokens=99, **options):
        tokens = target.tokenizer.encode(text + "....", add_special_tokens=False)
        script = forced(make_engine(target), tokens, max_new_tokens=len(tokens), ignore_eos=True)
        engine = make_engine(target, ScriptedDrafter([script], repeat(depth)))
        sequence = forced(engine, tokens, max_new_tokens=max_new_tokens, **options)
        assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity
        assert len(sequence.answer) == 1 + sequence.stats.steps + sequence.stats.accepted
        return sequence

    return speak


@pytest.mark.parametrize(
    ("stops", "cap", "text", "reason"),
    [
        (("d",), 6, "abcd", FinishReason.STOP_SEQUENCE),
        (("g",), 6, "abcdef", FinishReason.LENGTH),
        (("zz", "bcd"), 6, "abcd", FinishReason.STOP_SEQUENCE),
        (("f",), 6, "abcdef", FinishReason.STOP_SEQUENCE),
        (("gt",), 20, "abcdefgthe", FinishReason.STOP_SEQUENCE),  # ends inside the token "the"
        (("aa",), 3, "abc", FinishReason.LENGTH),  # the prompt's last letter does not count
    ],
)
def test_nothing_leaks_past_a_stop_or_the_cap(speak, stops, cap, text, reason):
    sequence = speak("abcdefgthe", stop_sequences=stops, max_new_tokens=cap)
    assert (sequence.text, sequence.finish_reason) == (text, reason)
    assert "".join(token.text for token in sequence.answer) == text


@pytest.mark.parametrize("eos", ["<eos>", "<end_of_turn>"])
def test_each_eos_token_ends_the_answer_and_stays_out_of_its_text(speak, eos):
    sequence = speak(f"ab<image>c{eos}def")
    assert (sequence.text, sequence.finish_reason) == ("abc", FinishReason.EOS_TOKEN)
    assert [token.text for token in sequence.answer if token.special] == ["<image>", eos]
    assert speak(f"ab{eos}de", ignore_eos=True, max_new_tokens=5).text == "abde"


def test_a_special_token_stops_an_answer_only_by_its_whole_name(speak):
    assert speak("a<image>b<c", stop_sequences=("<",)).text == "ab<"
    assert speak("a<image>b<c", stop_sequences=("<image>",)).text == "a"


def test_special_tokens_are_kept_on_request_but_not_the_one_that_ends_the_answer(speak):
    sequence = speak("a<image>b<eos>c", skip_special_tokens=False)
    assert (sequence.text, sequence.finish_reason) == ("a<image>b", FinishReason.EOS_TOKEN)
    assert [token.special for token in sequence.answer] == [False, False, False, True]


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_token_ends_the_answer_as_eos_does(speak, ignore_eos):
    sequence = speak("abcdef", stop_token_ids=frozenset([TOKEN["d"]]), ignore_eos=ignore_eos)
    assert (sequence.text, sequence.finish_reason) == ("abc", FinishReason.EOS_TOKEN)


@pytest.mark.parametrize(("min_tokens", "text"), [(1, "ab"), (2, "abcb"), (3, "abcb")])
def test_a_stop_sequence_within_min_tokens_is_passed_over(speak, min_tokens, text):
    assert speak("abcbd", stop_sequences=("b",), min_tokens=min_tokens).text == text


def test_a_rejected_eos_ends_nothing(speak):
    assert TOKEN["<start_of_image>"] - 1 in EOS_IDS  # the script's wrong guess for that token
    sequence = speak("a<start_of_image>bc", depth=0, max_new_tokens=4)
    assert (sequence.text, sequence.finish_reason) == ("abc", FinishReason.LENGTH)


@pytest.mark.parametrize("depth", range(4))
def test_characters_that_span_tokens_and_steps_stream_whole(speak, depth):
    sequence = speak("a🦅é漢<eos>", depth)
    assert [t.text for t in sequence.answer if t.text] == ["a", "🦅", "é", "漢", "<eos>"]
    assert sequence.text == "a🦅é漢"


def test_a_character_cut_off_by_the_cap_shows_as_broken(speak):
    sequence = speak("a🦅", max_new_tokens=3)
    assert sequence.text == "".join(token.text for token in sequence.answer) == "a\ufffd"


def test_sentencepiece_spaces_and_byte_fallback():
    pieces = ["▁Hello", "▁world", "!", "<0xC3>", "<0xA9>"]
    backend = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "!"))
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    stream = IncrementalDetokenizer(
        Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend)), [0]
    )
    assert [stream.push(t) for t in (1, 3, 4, 3, 4, 1)] == [" world", "", "é", "", "é", " world"]


@pytest.mark.parametrize(
    ("stops", "pieces", "sent"),
    [
        (["END"], ["aE", "N", "Db"], ["a", "", ""]),
        (["END"], ["aE", "N", "x", "E"], ["a", "", "ENx", "E"]),
        (["aab"], ["a", "a", "a", "b"], ["", "", "a", ""]),
        (["cd", "bcde"], ["ab", "cde"], ["a", ""]),
        ([], ["a", "b"], ["a", "b"]),
        (["b"], ["a", "b", "c", "b"], ["a", "", "bc", ""]),  # the first is within `min_tokens`
    ],
)
def test_openai_streams_hold_back_what_may_become_a_stop(stops, pieces, sent):
    stop_filter, updates = StopFilter(stops), [Update(0, [Token(0, p, 0, False)]) for p in pieces]
    reason = "stop_sequence" if any(stop in "".join(pieces) for stop in stops) else "length"
    updates[-1] = updates[-1]._replace(ending=SimpleNamespace(reason=reason, unsent=""))
    assert [stop_filter.push(update) for update in updates] == sent
