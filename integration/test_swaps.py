"""A server's draft is swapped again and again under mixed load, and no answer changes."""

import json
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import torch

from integration.support.processes import start_attached_server, wait_until
from tests.support.checkpoints import chat_parts
from tests.support.driving import random_draft
from tests.support.zoo import openai_messages
from tgi_eagle.drafts.checkpoint import WEIGHTS, load_draft, save_draft
from tgi_eagle.learn.folder import LearningFolder, Record
from tgi_eagle.learn.speed import Score

FAMILY = "gemma3"
ROUTE = "/v1/chat/completions"
CLIENTS = 4
MEASURED_STEPS = 250
GOOD_TAU = 1.7  # the trained draft has 2.2; a random one 1.2, by the noise of sampled requests


def solo_plain_cases(server):
    cases = []
    for number in range(12):
        parts = chat_parts(number % 3, number % 4)
        sampling = {"seed": number, "temperature": 0.7} if number % 2 else {"temperature": 0}
        body = {"messages": openai_messages(parts), "max_tokens": 12 + 2 * number, **sampling}
        reply = server.http.post(ROUTE, json=body | {"speculate": 0}).json()
        cases.append((body, reply["choices"][0]["message"]["content"]))
    return cases


def ask(server, body, expected, fate):
    if fate == "whole":
        reply = server.http.post(ROUTE, json=body).json()
        assert reply["choices"][0]["message"]["content"] == expected
        return
    text = ""
    with server.http.stream("POST", ROUTE, json=body | {"stream": True}) as response:
        for line in filter(lambda line: line.endswith("}"), response.iter_lines()):
            text += json.loads(line.removeprefix("data: "))["choices"][0]["delta"]["content"]
            if fate == "leaves":
                assert expected.startswith(text)
                return
    assert text == expected


@contextmanager
def mixed_load(server, cases):
    """Yields the count of the requests that have ended, by their fate."""
    is_over, fates = threading.Event(), Counter()

    def run_client(rng):
        while not is_over.is_set():
            fate = rng.choice(["whole", "stream", "stream", "leaves"])
            ask(server, *rng.choice(cases), fate)
            fates[fate] += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(run_client, random.Random(seed)) for seed in range(CLIENTS)]
        try:
            yield fates
        finally:
            is_over.set()
            for client in clients:
                client.result()


def tokens_per_step(server):
    """Of the steps to come."""

    def counts():
        names = ("tgi_eagle_tree_nodes_count", "tgi_eagle_depth_accepted_total")
        return [server.shard.metric(name) for name in names]

    steps, accepted = counts()
    wait_until(lambda: counts()[0] > steps + MEASURED_STEPS)
    later_steps, later_accepted = counts()
    return 1 + (later_accepted - accepted) / (later_steps - steps)


def learner_of(server):
    for child in server.shard_process.children():
        with suppress(psutil.Error):
            if "tgi_eagle.learn.worker" in child.cmdline():
                return child
    return None


def test_every_answer_is_its_solo_plain_one_whatever_happens_to_the_draft(zoo, tmp_path):
    target = zoo.target(FAMILY)
    trained = load_draft(zoo.trained_draft(FAMILY), target)
    others = [
        random_draft(target, "dspark"),
        random_draft(target, aux_boundaries=(1, 3), windows=(None, None)),
    ]
    not_finite = random_draft(target)
    not_finite.tensors["fc.weight"][0, 0] = torch.inf
    link, learning, log = tmp_path / "draft", LearningFolder(tmp_path / "learnt"), tmp_path / "log"
    versions = (tmp_path / f"version-{number}" for number in count())

    def link_to(draft):
        save_draft(draft, folder := next(versions))
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(link)

    def logged(line):
        return log.read_text().count(line)

    def swap_to(draft, line="Swapped in the draft"):
        before = logged(line)
        link_to(draft)
        wait_until(lambda: logged(line) > before)

    def offer_candidate(draft, line, is_damaged=False):
        """As the learner does. One that starts removes any candidate, so it may take two."""
        record = Record(origin="", learnt_tokens=1, score=Score(2, 2), rival_score=Score(1, 1))
        elsewhere, before = LearningFolder(next(versions)), logged(line)
        elsewhere.path.mkdir()
        elsewhere.write_candidate(draft, record)
        if is_damaged:
            (elsewhere.candidate / WEIGHTS).write_bytes(b"cut short")
        learning.work.mkdir(exist_ok=True)

        def is_judged():
            if not learning.candidate.exists() and logged(line) == before:
                shutil.copytree(elsewhere.candidate, tmp_path / "copy").rename(learning.candidate)
            return logged(line) > before

        wait_until(is_judged)

    link_to(random_draft(target))
    flags = ("--draft", link, "--learn", learning.path, "--speculate", 4)
    flags += ("--max-batch-total-tokens", 512)
    with (
        log.open("w") as file,
        start_attached_server(zoo.folder(FAMILY), *flags, stdout=file, stderr=file) as server,
    ):
        with mixed_load(server, solo_plain_cases(server)) as fates:
            assert tokens_per_step(server) < GOOD_TAU
            for other in others:
                swap_to(trained)
                assert tokens_per_step(server) > GOOD_TAU
                swap_to(other)
                assert tokens_per_step(server) < GOOD_TAU
            assert logged(f"Swapped in the draft in {link}: dspark") == 1
            wait_until(lambda: logged("Learning cannot go on from the new draft: it reads other"))

            (learner := wait_until(lambda: learner_of(server))).kill()
            wait_until(lambda: learner_of(server) not in (None, learner))
            offer_candidate(trained, "Refused and removed a candidate", is_damaged=True)
            offer_candidate(not_finite, "values that are not finite")
            assert tokens_per_step(server) < GOOD_TAU
            offer_candidate(trained, ": promoted")
            swap_to(not_finite, "Refused the draft")
            assert server.http.get("/info").json()["draft"] == f"learnt in {learning.path}"
            assert tokens_per_step(server) > GOOD_TAU

            swap_to(random_draft(target))  # the user's draft takes the learnt one's place
            assert server.shard.status().draft == str(link) and tokens_per_step(server) < GOOD_TAU

        wait_until(server.shard.is_idle)
        assert min(fates.values()) > 10 and len(fates) == 3
        assert server.shard.metric("tgi_eagle_reused_prompt_tokens_total")
        status = server.shard.status()
        assert (status.draft_swaps, status.draft_refusals, status.draft_failures) == (6, 1, 0)
        assert any(learning.traffic.iterdir()) and learning.record() is not None
        learner = wait_until(lambda: learner_of(server))
    wait_until(lambda: not learner.is_running())
    assert "Traceback" not in log.read_text()
