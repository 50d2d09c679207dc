"""A shard's learning without its gRPC server, and a learner that runs in the test's process."""

import time
from contextlib import contextmanager
from dataclasses import replace

from tests.support.checkpoints import chat_parts
from tests.support.driving import make_request
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.learn.schedule import Schedule
from tgi_eagle.learn.service import Learning
from tgi_eagle.shard.draft_swapper import DraftSwapper
from tgi_eagle.shard.engine_loop import EngineLoop

# From nothing, it has two rounds on the same traffic.
QUICK = Schedule(least_new_tokens=512, most_held_out_tokens=256, least_gain=9, retry_seconds=0)


def requests(target, seeds, images=0, **options):
    return [make_request(target, chat_parts(images, seed), 32, **options) for seed in seeds]


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class LearningShard:
    def __init__(self, options, schedule):
        self.learning = Learning(options, schedule)
        options = self.learning.starting_options()
        self.engine = load_engine(options, observe=self._observe)
        self.loop = EngineLoop(self.engine)
        self.swap = DraftSwapper(self.engine, self.loop, options).swap

    def _observe(self, target, draft):
        self.recorder = self.learning.observe(target, draft)
        return self.recorder

    def start(self):
        self.learning.start(self.engine, self.swap, self.loop.submit)

    def serve(self, seeds, images=0, store=True):
        """Returns each answer's tokens, and the tokens a step."""
        engine = self.engine

        def run():
            ids = [engine.add(each) for each in requests(engine.target, seeds, images, store=store)]
            sequences = [engine.sequences[each] for each in ids]
            while engine.has_work:
                engine.step()
            return sequences

        sequences = self.loop.submit(run).result()
        self.recorder.flush()
        accepted, steps = (
            sum(getattr(s.stats, n) for s in sequences) for n in ("accepted", "steps")
        )
        return [[token.id for token in s.answer] for s in sequences], 1 + accepted / steps


@contextmanager
def learning_shard(options, schedule=QUICK, **changes):
    shard = LearningShard(replace(options, **changes), schedule)
    try:
        yield shard
    finally:
        shard.learning.close()
        shard.loop.close(5)
