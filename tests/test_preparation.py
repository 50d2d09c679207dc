"""The requests of a Prefill are prepared apart from each other."""

import threading
from concurrent.futures import wait

from tests.support.checkpoints import picture
from tests.support.driving import served_engine
from tgi_eagle.engine.grammar import GrammarCompiler
from tgi_eagle.engine.request import Watermark
from tgi_eagle.shard.engine_loop import EngineLoop, OutputStream
from tgi_eagle.shard.preparation import IMAGE_THREADS, Arrival, Preparer
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3


def arrival(text, regex=None):
    message = v3.Request()
    message.input_chunks.chunks.add(image=v3.Image(data=picture(0)))
    message.input_chunks.chunks.add(text=text)
    message.stopping_parameters.max_new_tokens = 1
    if regex:
        message.parameters.grammar, message.parameters.grammar_type = regex, v3.GRAMMAR_TYPE_REGEX
    return Arrival(message, eagle.Options(), OutputStream())


def test_slow_grammars_hold_up_no_picture_and_no_request_with_their_prompt(zoo, monkeypatch):
    may_compile, compile_now = threading.Event(), GrammarCompiler.compile
    monkeypatch.setattr(
        GrammarCompiler, "compile", lambda *given: may_compile.wait() and compile_now(*given)
    )
    engine = served_engine(zoo, "idefics3", max_batch_total_tokens=2048)
    loop = EngineLoop(engine)
    preparer = Preparer(engine, RequestReader(engine, Watermark(0.5, 2)), loop)
    slow = [arrival(f"{number}", "a+") for number in range(IMAGE_THREADS)]
    plain = [arrival("0"), arrival("another")]
    futures = preparer.start([*slow, *plain])
    try:
        assert not wait(futures[len(slow) :], 60).not_done
        assert not any(future.done() for future in futures[: len(slow)])
    finally:
        may_compile.set()
    assert not wait(futures, 60).not_done
    loop.close(60)
    assert all(each.stream.request for each in [*slow, *plain])
