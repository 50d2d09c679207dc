"""Through the router and the shard: no request holds another up. It is counted in steps."""

import asyncio
import tempfile
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest

from integration.support.held_router import held_engine, router, until
from integration.support.strict_router import StrictRouter
from integration.test_shard import request as v3_request
from router_adapter.jobs import ChatMessage, Job
from tests.support.checkpoints import picture
from tests.support.driving import make_engine
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.shard import preparation
from tgi_eagle.shard.engine_loop import MAX_STEPS_AHEAD
from tgi_eagle.shard.server import serving
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.generate_pb2_grpc import TextGenerationServiceStub

PICTURES = [picture(seed, (64, 64)) for seed in range(3)]  # of five tiles each


@pytest.fixture(scope="module")
def target(zoo):
    """Without an image cache, which would hide a picture that is prepared twice."""
    return open_target(ModelOptions(str(zoo.folder("idefics3")), backend="cpu", image_cache_mib=0))


@pytest.fixture
def prepared(target, monkeypatch):
    """The thread that prepared each prompt."""
    threads, encode = [], target.input_processor.encode

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        return encode(*arguments)

    monkeypatch.setattr(target.input_processor, "encode", noting)
    return threads


def job(parts, max_new_tokens=2, **options):
    chat = [ChatMessage("user", parts)]
    return Job(messages=chat, max_new_tokens=max_new_tokens, ignore_eos=True, **options)


async def run(batcher, job):
    return [update async for update in batcher.generate(job)]


@pytest.mark.parametrize("parts", [PICTURES, ["long " * 90]], ids=["tiles", "text"])
def test_a_short_request_passes_eight_choices_whose_prompt_is_prepared_once(
    target, prepared, parts
):
    # The cache could not hold eight copies of the long text.
    engine = held_engine(target, cache_tokens=1024, max_prefill_tokens=32)

    async def scenario():
        async with router(engine) as (_, batcher):
            heavy = asyncio.create_task(run(batcher, job(parts, choices=8)))
            await until(lambda: len(engine.sequences) == 8)
            engine.permits.release(2)
            await until(lambda: engine.steps == 2)
            short = asyncio.create_task(run(batcher, job(["Hi"], 1)))
            await until(lambda: len(batcher.waiting) + len(batcher.running) == 9)
            while not short.done():
                engine.permits.release()
                await asyncio.wait([short], timeout=0.5)
            # The slice under way and its own step, and one more if the machine stalled.
            assert engine.steps <= 2 + 3 and not heavy.done()
            engine.free = True
            assert sum(update.ending is not None for update in await heavy) == 8

    asyncio.run(scenario())
    assert len(prepared) == 2 and "engine" not in prepared
    assert engine.statistics.tower_calls == (15 if parts is PICTURES else 0)


def test_a_short_request_passes_large_uploads_that_need_several_calls(target):
    engine = held_engine(target, cache_tokens=8192, max_prefill_tokens=32)
    uploads = [picture(seed, (64, 64)) + bytes(3 << 20) for seed in range(8)]

    async def scenario():
        async with router(engine) as (_, batcher):
            heavy = [asyncio.create_task(run(batcher, job(PICTURES)))]
            await until(lambda: engine.sequences)
            heavy += [asyncio.create_task(run(batcher, job([upload]))) for upload in uploads]
            await until(lambda: len(batcher.waiting) + len(batcher.running) == 9)
            short = asyncio.create_task(run(batcher, job(["Hi"], 1)))
            await until(lambda: len(batcher.waiting) + len(batcher.running) == 10)
            while not short.done():
                engine.permits.release()
                await asyncio.wait([short], timeout=0.5)
            assert engine.steps <= 4
            engine.free = True
            assert all(updates[-1].ending for updates in await asyncio.gather(*heavy))

    asyncio.run(scenario())


def test_a_prompt_that_the_shard_had_no_room_to_hold_is_prepared_again(
    target, prepared, monkeypatch
):
    monkeypatch.setattr(preparation, "_HELD_PROMPTS", 0)
    engine = held_engine(target)
    engine.free = True

    async def scenario():
        async with router(engine) as (_, batcher):
            return await run(batcher, job(PICTURES[:1], 5, choices=3))

    endings = [update.ending for update in asyncio.run(scenario()) if update.ending]
    assert [(each.generated_tokens, each.text) for each in endings] == [(5, endings[0].text)] * 3
    assert (len(prepared), engine.statistics.tower_calls) == (2, 5)


@contextmanager
def tgi_router(engine):
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(engine, f"{folder}/shard", ModelOptions("")),
        grpc.insecure_channel(f"unix:{folder}/shard-0") as channel,
    ):
        yield StrictRouter(SimpleNamespace(v3=TextGenerationServiceStub(channel)))


def test_behind_tgi_answers_go_on_and_others_join_while_a_prompt_is_prepared(target, monkeypatch):
    go_on, resized, resize = threading.Event(), [], target.vision.resize

    def slow_resize(image):
        resized.append(go_on.wait(60))
        return resize(image)

    monkeypatch.setattr(target.vision, "resize", slow_resize)
    engine = make_engine(target)
    with tgi_router(engine) as tgi:
        choices = [v3_request(number, PICTURES[:1], 3) for number in range(8)]
        batch = tgi.prefill(1, choices)
        assert batch.size == batch.current_tokens == 8  # so that it has the budget to send more
        batch = tgi.prefill(2, [v3_request(8, ["Hi"], 3)], cached=batch)
        while 8 not in tgi.endings:
            batch = tgi.decode(batch)
        assert not resized
        go_on.set()
        tgi.drain(batch)
    assert (len(tgi.endings), resized, engine.statistics.failed_requests) == (9, [True], 0)


def test_behind_tgi_a_few_pictures_are_prepared_at_once_and_a_text_passes_them(target, monkeypatch):
    go_on, begun, resize = threading.Event(), [], target.vision.resize

    def slow_resize(image):
        begun.append(image.size)
        go_on.wait(60)
        return resize(image)

    monkeypatch.setattr(target.vision, "resize", slow_resize)
    with tgi_router(make_engine(target)) as tgi:
        pictures = [v3_request(seed, [picture(seed, (16, 16))], 1) for seed in range(20)]
        batch = tgi.prefill(1, [*pictures, v3_request(20, ["Hi"], 3)])
        while 20 not in tgi.endings:
            batch = tgi.decode(batch)
        assert len(begun) <= preparation.IMAGE_THREADS
        go_on.set()
        tgi.drain(batch)
    assert (len(begun), len(tgi.endings)) == (20, 21)


def test_a_request_that_is_dropped_while_it_is_prepared_never_runs(target, monkeypatch):
    go_on, resize = threading.Event(), target.vision.resize
    monkeypatch.setattr(target.vision, "resize", lambda image: go_on.wait(60) and resize(image))
    engine = make_engine(target)
    with tgi_router(engine) as tgi:
        tgi.prefill(1, [v3_request(0, PICTURES[:1])])
        tgi.v3.ClearCache(v3.ClearCacheRequest(id=1))
        go_on.set()
        tgi.drain(tgi.prefill(2, [v3_request(1, ["Hi"], 4 * MAX_STEPS_AHEAD)]))
    assert (engine.has_work, engine.statistics.tower_calls) == (False, 0)
