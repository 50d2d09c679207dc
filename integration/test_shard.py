"""A shard process, driven through generate.v3 alone, as TGI's router would."""

import math

import grpc
import pytest
import torch

from integration.support.processes import start_shard
from integration.support.strict_router import StrictRouter
from tests.support.checkpoints import EOS_IDS, chat_parts, picture
from tgi_eagle.wire import generate_pb2 as v3

FAMILY = "qwen2_5_vl"


@pytest.fixture(scope="module")
def running_shard(zoo):
    flags = ("--draft", zoo.trained_draft(FAMILY), "--speculate", 6)
    flags += ("--dtype", "bfloat16")  # float32 products, since log-probabilities are compared
    with start_shard(zoo.folder(FAMILY), *flags, "--max-batch-total-tokens", 528) as shard:
        yield shard


@pytest.fixture
def shard(running_shard):
    running_shard.v3.Warmup(v3.WarmupRequest(max_prefill_tokens=4096))
    yield running_shard
    assert running_shard.is_idle()


def request(
    request_id, parts, max_new_tokens=24, stop=(), top_n_tokens=0, truncate=500, **parameters
):
    chunks = [
        v3.InputChunk(text=part)
        if isinstance(part, str)
        else v3.InputChunk(image=v3.Image(data=part, mimetype="image/jpeg"))  # they are PNGs
        for part in ["<bos>user:\n", *parts, "<end_of_turn>model:"]
    ]
    return v3.Request(
        id=request_id,
        input_chunks=v3.Input(chunks=chunks),
        parameters=v3.NextTokenChooserParameters(**parameters),
        stopping_parameters=v3.StoppingCriteriaParameters(
            max_new_tokens=max_new_tokens, stop_sequences=stop
        ),
        top_n_tokens=top_n_tokens,
        truncate=truncate,
        blocks=[0],
        slots=[0],
        cache_len=7,  # a prefix that the shard has never seen
    )


def served(shard, *requests):
    router = StrictRouter(shard)
    return router.drain(router.prefill(1, requests))


def test_discovery_info_and_health(shard):
    assert shard.v3.ServiceDiscovery(v3.ServiceDiscoveryRequest()).urls == [f"unix://{shard.path}"]
    assert shard.v3.Health(v3.HealthRequest()) == v3.HealthResponse()
    info = shard.v3.Info(v3.InfoRequest())
    assert (info.speculate, info.block_size, info.support_chunking) == (6, 16, True)
    assert not (info.requires_padding or info.use_prefix_caching or info.HasField("window_size"))


def test_warmup_echoes_given_limits_chooses_missing_ones_and_refuses_impossible_ones(shard):
    def warm_up(**limits):
        reply = shard.v3.Warmup(v3.WarmupRequest(max_prefill_tokens=64, **limits))
        return reply.max_input_tokens, reply.max_total_tokens, reply.max_supported_total_tokens

    assert warm_up(max_input_tokens=50, max_total_tokens=60) == (50, 60, 528)
    *limits, capacity = warm_up()
    assert limits == [511, 512]
    assert capacity // 16 - 1 >= math.ceil((512 + 6 - 1) / 16)  # the router's own sum, in pages
    with pytest.raises(grpc.RpcError, match="512 tokens of the model's context"):
        warm_up(max_total_tokens=513)


def test_tokens_logprobs_and_top_tokens_are_the_targets(shard, zoo):
    parts, oracle = chat_parts(2), zoo.oracle(FAMILY)
    router = served(shard, request(5, parts, top_n_tokens=3))
    tokens = oracle.greedy(parts, 24)
    logprobs = oracle.run(parts, tokens[:-1]).logits[-len(tokens) :].log_softmax(1)
    best = logprobs.topk(3)

    assert router.column(5, "ids") == tokens
    assert max(len(generation.tokens.ids) for generation in router.generations[5]) > 2
    assert router.column(5, "logprobs") == pytest.approx(best.values[:, 0].tolist(), abs=1e-3)
    top = [entry for generation in router.generations[5] for entry in generation.top_tokens]
    assert [list(entry.ids) for entry in top] == best.indices.tolist()
    ours = torch.tensor([list(entry.logprobs) for entry in top])
    torch.testing.assert_close(ours, best.values, atol=1e-3, rtol=0)
    ending = router.endings[5]
    assert ending.text == oracle.tokenizer.decode(tokens, skip_special_tokens=True)
    assert (ending.generated_tokens, ending.HasField("seed")) == (len(tokens), False)


def test_batches_merge_and_filter_while_prompts_are_chunked(shard, zoo):
    shard.v3.Warmup(v3.WarmupRequest(max_prefill_tokens=30))
    parts = [chat_parts(images, seed) for seed, images in enumerate([0, 1, 3, 2])]
    router = StrictRouter(shard)
    dropped = request(1, parts[1])
    dropped.stopping_parameters.ignore_eos_token = True  # or it might end before it is filtered
    first = router.prefill(10, [request(0, parts[0]), dropped])
    second = router.prefill(11, [request(2, parts[2])])
    assert (router.generations[2], second.request_ids) == ([], [2])
    merged = router.prefill(12, [request(3, parts[3])], cached=router.decode(first, second))
    assert sorted(merged.request_ids) == [0, 1, 2, 3]
    kept = shard.v3.FilterBatch(v3.FilterBatchRequest(batch_id=merged.id, request_ids=[0, 2, 3]))
    router.drain(kept.batch)
    assert router.endings.keys() == {0, 2, 3}
    for survivor in router.endings:
        assert router.column(survivor, "ids") == zoo.oracle(FAMILY).greedy(parts[survivor], 24)


@pytest.mark.parametrize(
    "parameters",
    [
        {"do_sample": True},
        {"temperature": 1.5},
        {"top_k": 20},
        {"top_p": 0.9},
        {"typical_p": 0.5},
    ],
    ids=str,
)
def test_each_sampling_parameter_samples_and_its_seed_repeats(shard, parameters):
    seeds = [2**64 - 1, 2**64 - 1, 3]
    router = served(shard, *(request(i, ["a"], seed=s, **parameters) for i, s in enumerate(seeds)))
    assert router.column(0, "ids") == router.column(1, "ids") != router.column(2, "ids")
    assert [router.endings[i].seed for i in range(3)] == seeds


def test_penalties_and_stop_sequences(shard, zoo):
    parts = chat_parts(0)
    plain = served(shard, request(0, parts, 60))
    stop = next(text for text in plain.column(0, "texts")[3:] if text and text[0] != "<")
    router = served(
        shard,
        request(1, parts, 60, repetition_penalty=1.8),
        request(2, parts, 60, frequency_penalty=40.0),
        request(3, parts, 60, stop=[stop]),
    )
    assert router.column(1, "ids") == zoo.oracle(FAMILY).greedy(parts, 60, repetition_penalty=1.8)
    assert router.column(2, "ids") != plain.column(0, "ids")
    assert router.endings[3].finish_reason == v3.FINISH_REASON_STOP_SEQUENCE
    assert router.endings[3].text.startswith(plain.endings[0].text.partition(stop)[0] + stop)


@pytest.mark.parametrize(
    "bad",
    [
        request(1, [b"not an image"]),
        request(1, ["a" * 600], truncate=600),
        request(1, ["a"], temperature=float("nan")),
        request(1, ["a"], grammar="(", grammar_type=v3.GRAMMAR_TYPE_REGEX),
    ],
    ids=["image", "length", "temperature", "grammar"],
)
def test_a_bad_request_ends_alone(shard, zoo, bad):
    router = served(shard, bad, request(2, chat_parts(1)))
    assert router.column(1, "ids") == [min(EOS_IDS)]
    assert router.endings[1].finish_reason == v3.FINISH_REASON_EOS_TOKEN
    assert router.column(2, "ids") == zoo.oracle(FAMILY).greedy(chat_parts(1), 24)


def test_requests_that_the_router_has_counted_short_all_finish(shard, zoo):
    """It takes a tiny picture for no tokens, and so admits too many, for too long an answer."""
    parts = [picture(0, (10, 10))] * 8
    endless = {"grammar": "[a-z]{2000}", "grammar_type": v3.GRAMMAR_TYPE_REGEX}
    requests = [request(i, [*parts, "x" * 400, str(i)], 90, **endless) for i in range(2)]
    requests += [request(i, [str(i), *parts]) for i in range(2, 20)]
    router = served(shard, *requests)
    room = 512 - zoo.oracle(FAMILY).inputs([*parts, "x" * 400, "0"])["input_ids"].shape[1]
    assert [router.endings[i].generated_tokens for i in range(2)] == [room] * 2
    for i in (2, 11, 19):
        assert router.column(i, "ids") == zoo.oracle(FAMILY).greedy([str(i), *parts], 24)
    assert len(router.endings) == 20


def test_the_routers_liveness_probe(shard):
    stopping = v3.StoppingCriteriaParameters(max_new_tokens=1)
    probe = v3.Request(id=2**64 - 1, inputs="liveness", truncate=1, stopping_parameters=stopping)
    router = StrictRouter(shard)
    assert router.prefill(2**64 - 1, [probe]) is None
    assert router.endings[2**64 - 1].finish_reason == v3.FINISH_REASON_LENGTH


def test_clearing_filtering_and_reusing_ids(shard):
    router = StrictRouter(shard)
    router.prefill(1, [request(1, ["a"])])
    batch = router.prefill(1, [request(1, ["b"])])  # as after a restart of the router
    assert not shard.is_idle()
    assert shard.v3.FilterBatch(v3.FilterBatchRequest(batch_id=1)).batch.size == 0
    assert shard.is_idle()
    for _ in range(2):
        shard.v3.ClearCache(v3.ClearCacheRequest(id=1))
    with pytest.raises(grpc.RpcError, match="batch 1 is not in the cache"):
        router.decode(batch)

    router.prefill(2, [request(2, ["a"])])
    batch = router.prefill(3, [request(3, ["a"])])
    with pytest.raises(grpc.RpcError, match="same id"):
        router.prefill(4, [request(3, ["a"])], cached=batch)
    shard.v3.ClearCache(v3.ClearCacheRequest())
