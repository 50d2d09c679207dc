"""The cuda backend on a fake GPU, which tells the host's tensors from the device's.

The fake fails a test on any mix-up, on a race between streams, and on a copy or a wait in a
capture. Most tests skip the kernels, so that the draft and the target both say token 0.
"""

import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts
from tests.support.driving import (
    add,
    answer,
    finish,
    make_engine,
    make_request,
    random_draft,
    token_ids,
)
from tests.support.fake_cuda import fake_cuda
from tests.support.fake_device import DEVICE, DeviceError
from tests.support.narrow_drafts import narrow_draft
from tests.support.zoo import TINY_CAPTURE, TINY_TRAINING, write_prompts
from tgi_eagle.backends.cuda import open_gpu
from tgi_eagle.backends.cuda.kernels.trees import follow_paths
from tgi_eagle.backends.cuda.recorder import CudaRecorder
from tgi_eagle.core.kv_cache import KVCache, KVCacheShape
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import build_engine
from tgi_eagle.engine.grammar import GrammarCompiler
from tgi_eagle.engine.replay import Recording, replay
from tgi_eagle.engine.request import Watermark
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.layers.rotary import Rotary, plain_frequencies
from tgi_eagle.loading.target import load_target
from tgi_eagle.train.capture import Capturer, Task
from tgi_eagle.train.store import Dataset
from tgi_eagle.train.trainer import Trainer

pytestmark = pytest.mark.interpreted

TREE_KERNELS = {"_place_trees", "_follow_paths", "_best_first_trees"}
SAMPLING_KERNELS = {"apply_penalties", "scan_groups", "choose_tokens"}
BLOCK_KINDS = ["dflash", "dspark", "peagle", "medusa"]
PENALTIES = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {5: 1.0}}


@pytest.fixture
def gpu():
    with fake_cuda(TREE_KERNELS.__contains__) as gpu:
        yield gpu


def gpu_target(zoo, family, **options):
    options = ModelOptions(str(zoo.folder(family)), **options)
    return load_target(options, open_gpu(options))


def serve(engine, *requests):
    running = [add(engine, request) for request in requests]
    finish(engine, *running)
    assert not any(sequence.error for sequence in running) and not engine.head.failures
    return running


def kinds(gpu):
    """Of the calls since it was last asked."""
    calls, gpu.calls = gpu.calls, []
    return Counter(call.kind for call in calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_server_starts_and_serves_without_a_pageable_copy(zoo, gpu, family, monkeypatch):
    monkeypatch.setattr("tgi_eagle.engine.builder.GPU_PREFILL_TOKENS", 96)
    monkeypatch.setattr("tgi_eagle.engine.builder.AUTO_SPECULATE", 3)
    monkeypatch.setattr("tgi_eagle.engine.warm_up._GRAPH_BYTES", 1 << 20)
    target = gpu_target(zoo, family, image_cache_mib=2)
    options = ModelOptions(fills_memory=True, cuda_graphs=(2,))
    engine = build_engine(options, target, random_draft(target))
    assert gpu.allocated > gpu.total_bytes / 2
    gpu.calls.clear()
    long = [*chat_parts(int(family in VISION_FAMILIES)), "long " * 40]
    serve(engine, *(make_request(target, parts, 8, sampling=PENALTIES) for parts in (["a"], long)))
    assert [call for call in gpu.calls if call.kind == "pageable"] == []
    assert ("launch", "gather") in gpu.calls  # a later chunk's keys, for flash attention
    assert bool(engine.statistics.tower_calls) == (family in VISION_FAMILIES)
    assert engine.statistics.decoding_steps and not engine.statistics.eager_steps


@pytest.mark.parametrize("graphs", [(2,), ()], ids=["graphs", "eager"])
def test_a_steady_step_waits_once(zoo, gpu, graphs, tmp_path):
    from tests.support.adapters import save_adapter  # gpu-check imports this file without peft

    save_adapter(zoo.oracle("gemma3"), tmp_path, seed=0)
    target = gpu_target(zoo, "gemma3", lora_adapters=f"a={tmp_path}", kv_cache_dtype="fp8_e4m3fn")
    drafter = create_drafter(random_draft(target), target)
    engine = make_engine(target, drafter, 3, cuda_graphs=graphs)
    add(engine, make_request(target, ["long " * 20], 99, adapter=1))
    add(engine, make_request(target, ["b"], 99, sampling=PENALTIES, top_n_tokens=2))
    for _ in range(3):
        engine.step()
    for _ in range(3):
        gpu.calls.clear()
        engine.step()
        counts = kinds(gpu)
        assert (counts["wait"], counts["download"], counts["pageable"]) == (1, 1, 0)
        if graphs:
            assert (counts["upload"], counts["replay"], counts["launch"]) == (2, 2, 0)
    assert not engine.head.failures and all(s.stats.accepted for s in engine.sequences.values())


def test_with_every_kernel_it_says_what_transformers_says_but_for_ties(zoo):
    with fake_cuda():
        target = gpu_target(zoo, "qwen2_5_vl", dtype="float16")
        drafter = create_drafter(random_draft(target), target)
        engine = make_engine(target, drafter, 1, cuda_graphs=(1,))
        (sequence,) = serve(engine, make_request(target, chat_parts(1), 4))
    tokens = token_ids(sequence)
    logits = zoo.oracle("qwen2_5_vl").run(chat_parts(1), tokens[:-1]).logits[-4:]
    assert (logits.amax(1) - logits[range(4), tokens]).max() <= 0.06


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_a_block_drafts_step_waits_once_up_to_the_end_of_the_context(zoo, gpu, kind, monkeypatch):
    """The second request takes over the first one's pages, in a cache with windows."""
    monkeypatch.setattr("tgi_eagle.speculate.tuning.DEVICE_TREE_SIZES", ())
    monkeypatch.setattr("tgi_eagle.engine.device_verifier.default_graph_sizes", lambda n: (n,))
    target = gpu_target(zoo, "gemma3")
    draft = narrow_draft(target, kind, **{} if kind == "medusa" else {"block_size": 20})
    engine = make_engine(target, create_drafter(draft, target), 3)
    engine.configure(replace(engine.limits, max_total_tokens=64, cuda_graphs=(2,)))
    assert target.decoder.layer_groups is not None
    request = make_request(target, ["long " * 9], 1, sampling=PENALTIES)
    serve(engine, request)
    sequence = add(engine, replace(request, max_new_tokens=64 - len(request.prompt.tokens)))
    for _ in range(2):
        engine.step()
    gpu.calls.clear()
    engine.step()
    assert kinds(gpu) == {"upload": 2, "replay": 2, "download": 1, "wait": 1}
    finish(engine, sequence)
    assert sequence.reused_prompt_tokens and sequence.stats.drafted and not sequence.error
    assert not engine.statistics.eager_steps and not engine.head.failures


@pytest.mark.parametrize(("graphs", "expected"), [((1, 2), {1: [1], 2: [1]}), ((2,), {})])
def test_a_block_draft_starts_under_auto_with_graphs_of_bounded_size(
    zoo, gpu, monkeypatch, graphs, expected
):
    monkeypatch.setattr("tgi_eagle.engine.builder.GPU_PREFILL_TOKENS", 96)
    monkeypatch.setattr("tgi_eagle.engine.builder.AUTO_SPECULATE", 2)
    monkeypatch.setattr("tgi_eagle.engine.warm_up._GRAPH_BYTES", 1 << 20)
    monkeypatch.setattr("tgi_eagle.speculate.device_drafter.MAX_GRAPH_ROWS", 8)
    target = gpu_target(zoo, "llama")
    options = ModelOptions(fills_memory=True, cuda_graphs=graphs)
    engine = build_engine(options, target, narrow_draft(target, "dspark", block_size=8))
    captured = {nodes: list(batches) for nodes, batches in engine.head.drafter._shapes.items()}
    assert captured == expected
    gpu.calls.clear()
    serve(engine, *(make_request(target, [text], 8, sampling=PENALTIES) for text in "ab"))
    assert not kinds(gpu)["pageable"]


@pytest.mark.parametrize("kind", ["eagle3", *BLOCK_KINDS, "lookup"])
def test_trees_that_grow_on_the_host(zoo, gpu, kind):
    target = gpu_target(zoo, "llama")
    draft = None if kind == "lookup" else narrow_draft(target, kind)
    tree = None if kind == "lookup" else "[[0], [1], [0, 0]]"
    engine = build_engine(ModelOptions(speculate=3, tree=tree, cuda_graphs=(1,)), target, draft)
    (sequence,) = serve(engine, make_request(target, ["a"], 8, sampling=PENALTIES))
    assert sequence.stats.drafted


def test_choices_that_need_the_host(zoo):
    grammar = GrammarCompiler(zoo.target("llama")).compile("regex", r"\d{9}")
    with fake_cuda((TREE_KERNELS | SAMPLING_KERNELS).__contains__):
        target = gpu_target(zoo, "llama")
        engine = make_engine(
            target, create_drafter(random_draft(target), target), 1, cuda_graphs=(3,)
        )
        digits, marked, scored = serve(
            engine,
            make_request(target, ["a"], 3, grammar=grammar),
            make_request(target, ["b"], 3, sampling={"watermark": Watermark(0.5, 2.0)}),
            make_request(target, ["c"], 1, prompt_logprobs=True, prompt_top_n_tokens=2),
        )
    assert re.fullmatch(r"\d{3,}", digits.text)
    assert [logits.device.type for logits in marked.logits] == ["cpu"] * 3
    assert not scored.unscored_prompt


def test_capture_training_and_evaluation(zoo, gpu, tmp_path, monkeypatch):
    family = "qwen2_5_vl"
    monkeypatch.setattr("tgi_eagle.train.engines._GPU_BATCH", 2)
    target = gpu_target(zoo, family)
    draft = random_draft(target)
    layers = draft.config.aux_layer_ids
    settings = replace(TINY_CAPTURE, max_new_tokens=6, aux_boundaries=layers)
    rows = Dataset.survey(write_prompts(tmp_path / "rows.jsonl", family, 2), Skips())
    tasks = [Task(number, row, "0") for number, row in enumerate(rows)]
    samples = [features for _, features in Capturer(target, settings, Skips()).capture(tasks)]
    assert len(samples) == 2

    trainer = Trainer(
        draft, target, replace(TINY_TRAINING, mixed_precision=False, mix_hidden_states=0.5)
    )
    assert trainer.learn(samples, 8, learning_rate=0.01, update=0) > 0

    recording = Recording.make(target, make_request(target, chat_parts(1)).prompt, [0] * 6, layers)
    counts = replay(target, create_drafter(trainer.draft(), target), [recording], nodes=3)
    assert counts.tokens_per_step > 1


def test_logits_that_are_not_finite_trip_no_assertion_on_the_device(zoo):
    with fake_cuda((TREE_KERNELS | SAMPLING_KERNELS).__contains__):
        target = gpu_target(zoo, "llama")
        engine = make_engine(target, create_drafter(random_draft(target), target), 1)
        sequence = add(engine, make_request(target, ["a"], 9))
        engine.step()
        target.decoder.capped = lambda logits: logits.fill_(torch.nan)
        finish(engine, sequence)
    assert "finite" in sequence.error


def test_the_device_moves_a_caches_entries_as_the_host_does(gpu):
    host, device = (KVCache(KVCacheShape(2, 3, 4), 6, place) for place in ("cpu", DEVICE))
    before = torch.arange(float(host.entries.numel())).view_as(host.entries)
    for cache in (host, device):
        cache.entries.copy_(before)
        cache.queue_moves([(2, 1), (3, 2), (5, 0)])
        edits = cache.take_edits(step_rows=1)
        cache.apply_edits([torch.tensor(each, device=cache.entries.device) for each in edits])
        assert torch.equal(cache.entries.cpu(), before[:, :, :, [5, 2, 3, 3, 4, 5, 6]])


def _captured(work):
    return lambda *args: CudaRecorder().capture(lambda: work(*args))


def _used_on_another_stream(host, device):
    with torch.cuda.stream(torch.cuda.Stream()):
        device.clone()


def _freed_without_record_stream(host, device):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        tensor = torch.ones_like(device)
    torch.cuda.synchronize()
    device += tensor
    del tensor
    with torch.cuda.stream(stream):
        torch.ones(2, device=DEVICE)


def _read_too_soon(host, device):
    host.pin_memory().copy_(device, non_blocking=True).numpy()


MISTAKES = {
    "mixes tensors": lambda host, device: device + host,
    "`index_select` mixes": lambda host, device: device.index_select(0, host),
    "indexed by one on the device": lambda host, device: host[device],
    "NumPy cannot read": lambda host, device: device[:1].numpy(),
    "cannot be pinned": lambda host, device: device.pin_memory(),
    "trips an assertion": lambda host, device: device.index_select(0, device - 1),
    "is given a tensor on the host": lambda host, device: follow_paths(device, host, device, 1),
    "cannot hold this pageable": _captured(lambda host, device: device[host]),
    "cannot hold this wait": _captured(lambda host, device: device[device[0]]),
    "in no fixed order": _used_on_another_stream,
    "another stream still uses": _freed_without_record_stream,
    "has not waited for": _read_too_soon,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_fake_rejects(gpu, message):
    host = torch.zeros(2, dtype=torch.int64)
    with pytest.raises(DeviceError, match=message):
        MISTAKES[message](host, torch.zeros_like(host, device=DEVICE))
    gpu.errors.clear()


def test_the_fake_counts_what_stalls_a_gpu(gpu):
    host, device = torch.arange(2), torch.arange(2, device=DEVICE)
    assert (device * host[1] + host.pin_memory().to(DEVICE, non_blocking=True)).device == DEVICE
    assert kinds(gpu) == {"upload": 1}
    for stall in (
        lambda: host.to(DEVICE, non_blocking=True),
        lambda: device[[0]],
        lambda: device.new_tensor([1]),
        lambda: device.__setitem__(device.clone(), 0),
    ):
        stall()
        assert kinds(gpu) == {"pageable": 1, "upload": 1, "wait": 1}
    with pytest.raises(TypeError):
        torch.cuda.synchronize(stream=None)


def test_a_mistake_is_found_though_the_engine_survives_its_draft(zoo):
    with (
        pytest.raises(DeviceError, match="rank_blocks` is given a tensor on the host"),
        fake_cuda(TREE_KERNELS.__contains__),
    ):
        target = gpu_target(zoo, "llama")
        drafter = create_drafter(random_draft(target), target)
        drafter._device_token_ids = drafter._device_token_ids.cpu()
        sequence = answer(make_engine(target, drafter, 1), make_request(target, ["a"], 3))
    assert sequence.error is None


def test_a_first_calls_upload_fails_a_capture_that_had_no_warm_up(gpu):
    rotary, positions = Rotary(plain_frequencies(100.0, 8)), torch.zeros(3, 1, device=DEVICE)
    with pytest.raises(DeviceError, match="capture cannot hold this pageable, in Rotary"):
        CudaRecorder().capture(lambda: rotary(positions))
    gpu.errors.clear()
