"""An engine behind a router, whose learning status and swaps are the test's to set."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from integration.support.browser import router_in_thread
from integration.support.held_router import held_engine
from integration.support.processes import http_client
from tests.support.driving import trained_drafter
from tgi_eagle.shard.eagle_service import EagleService


@dataclass
class Learner:
    status: object
    added: list = field(default_factory=list)  # the requests that reached the engine


@contextmanager
def learning_router(zoo, status):
    """Yields the engine, an HTTP client, and the `Learner`."""
    engine = held_engine(zoo.target("gemma3"), drafter=trained_drafter(zoo, "gemma3"), speculate=4)
    engine.free, engine.draft_name = True, "first"
    learner, add = Learner(status), engine.add

    def noting_add(request):
        learner.added.append(request)
        return add(request)

    def service(engine, reader, batches, preparer, *_, **__):
        return EagleService(engine, reader, batches, preparer, lambda: learner.status)

    engine.add = noting_add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tgi_eagle.shard.server.EagleService", service)
        with router_in_thread(engine) as url, http_client(url) as http:
            yield engine, http, learner
