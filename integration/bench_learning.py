"""Measures what `serve --learn` gains on one kind of traffic, and what it costs meanwhile.

python -m integration.bench_learning questions|invoices [FLAGS OF serve]
"""

import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from integration.support import traffic
from integration.support.asking import chat_body
from integration.support.processes import start_server, wait_until

# The model, its requests, how many are learnt from, and the idle seconds that follow.
CASES = {
    "questions": ("HuggingFaceTB/SmolLM2-135M-Instruct", traffic.questions, 200, 360),
    "invoices": ("HuggingFaceTB/SmolVLM-256M-Instruct", traffic.invoices, 100, 180),
}
NEW = 24  # requests for τ, and as many for the cost
STREAMS = 8
GAP_SECONDS = 1.3  # after which the learner runs again


def ask(server, contents, streams=1, **fields):
    """Returns the answers, and the seconds that they took."""

    def one(content):
        body = chat_body(content, max_tokens=160, temperature=0, **fields)
        answer = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return answer["choices"][0]["message"]["content"]

    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as threads:
        return list(threads.map(one, contents)), time.perf_counter() - started


def learning(server):
    return server.http.get("/info").json()["learning"]


def report_gain(server, moment, contents):
    """The draft and plain decoding take turns. Neither is stored."""
    names = ("depth_accepted_total", "tree_nodes_count", "decoding_seconds_total")
    drafted, plain = Counter(), Counter()
    for content in contents:
        answers = []
        for totals, fields in ((drafted, {}), (plain, {"speculate": 0})):
            totals.subtract({name: server.metric(f"tgi_eagle_{name}") for name in names})
            answers += ask(server, [content], store=False, **fields)[0]
            totals.update({name: server.metric(f"tgi_eagle_{name}") for name in names})
        assert answers[0] == answers[1]
    accepted, steps, seconds = (drafted[name] for name in names)
    gain, tokens = plain["decoding_seconds_total"] / seconds, learning(server)["learnt_tokens"]
    print(f"| {moment} | {tokens:,} | {1 + accepted / steps:.2f} | {gain:.2f}x |", flush=True)


def report_cost(flags, folder, contents):
    """Both servers have the learnt draft. One stores its answers, and learns between them."""
    again = folder.with_name("again")
    shutil.copytree(folder / "traffic", again / "traffic")
    flags = (*flags, "--draft", folder, "--no-prefix-caching", "--image-cache-mib", 0)
    with start_server(*flags) as usual, start_server(*flags, "--learn", again) as learns:
        wait_until(lambda: learning(learns)["state"] == "training")
        children = learns.shard_process.children()
        (learner,) = [child for child in children if "tgi_eagle.learn.worker" in child.cmdline()]
        for streams, size in ((1, 1), (STREAMS, 2 * STREAMS)):
            turns = [contents[first : first + size] for first in range(0, NEW, size)]
            ratios, totals = [], Counter()
            for turn in turns:
                time.sleep(GAP_SECONDS)
                _, with_learning = ask(learns, turn, streams)
                time.sleep(GAP_SECONDS)
                learner.suspend()  # or it would slow the other server too
                _, without = ask(usual, turn, streams)
                learner.resume()
                ratios.append(without / with_learning)
                totals.update(with_learning=with_learning, without=without)
            status, ratio = learning(learns), totals["without"] / totals["with_learning"]
            print(
                f"{streams} at once: {ratio:.2f}x the speed without --learn "
                f"({min(ratios):.2f}-{max(ratios):.2f}), with {status['promotions']} promotions",
                flush=True,
            )


def main():
    model, requests, count, idle_seconds = CASES[sys.argv[1]]
    flags, contents = ("--model-id", model, *sys.argv[2:]), requests(count + 2 * NEW)
    new = contents[count : count + NEW]
    print("| When | Tokens learnt from | τ | Decoding, against plain |\n| --- | --: | --: | --: |")
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "learnt")
        with start_server(*flags, "--learn", folder) as server:
            report_gain(server, "Before", new)
            ask(server, contents[:count], STREAMS)
            time.sleep(idle_seconds)
            report_gain(server, f"After {idle_seconds // 60} idle minutes", new)
            verdicts = [line for line in server.log.read_text().splitlines() if "candidate" in line]
        with start_server(*flags, "--learn", folder) as server:
            report_gain(server, "After a restart", new)
        print("", *verdicts, "", sep="\n")
        report_cost(flags, folder, contents[count + NEW :])


if __name__ == "__main__":
    main()
