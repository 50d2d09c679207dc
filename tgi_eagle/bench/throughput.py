"""The offline throughput benchmark: chats through `generate_batch`, and one after another."""

import time
from dataclasses import replace
from statistics import median

from tgi_eagle.api import Answer, Model, Options
from tgi_eagle.api.client import USUAL_BATCH_SIZE
from tgi_eagle.bench.comparison import Comparison
from tgi_eagle.bench.report import write_json
from tgi_eagle.bench.settings import BenchSettings
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.shipped import HELD_OUT_REQUESTS
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.inputs.dataset.rows import read_rows

_HELD_OUT_CHATS = HELD_OUT_REQUESTS.with_name("batch.jsonl")
_SEQUENTIAL, _BATCHED = "one after another", "generate_batch"
_WARM_UP_TOKENS = 24


def bench_throughput(options: ModelOptions, settings: BenchSettings) -> None:
    rows = read_rows(settings.data or _HELD_OUT_CHATS, settings.limit)
    chats = [[{"role": m.role, "content": m.parts} for m in row.read_question()] for row in rows]
    per_chat = [
        Options(
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            seed=seed,
            ignore_eos=settings.ignore_eos,
        )
        for seed in range(len(chats))
    ]
    if settings.out:
        settings.out.mkdir(parents=True, exist_ok=True)
    engine = load_engine(replace(options, max_concurrent_requests=USUAL_BATCH_SIZE))
    model, backend = Model(engine), engine.target.backend
    print(f"{options.model_id} on the {backend.name} backend, {backend.threads} threads\n")

    def one_after_another() -> list[Answer]:
        return [model.generate(chat, **own) for chat, own in zip(chats, per_chat, strict=True)]

    def batched() -> list[Answer]:
        return model.generate_batch(chats, per_chat=per_chat)

    warm_up_tokens = min(_WARM_UP_TOKENS, settings.max_new_tokens)
    for row, answer in zip(
        rows, model.generate_batch(chats, max_new_tokens=warm_up_tokens), strict=True
    ):
        if answer.error:
            raise SetupError(f"{row.location}: {answer.error}")
    model.generate(chats[0], max_new_tokens=warm_up_tokens)

    contenders = [(_SEQUENTIAL, one_after_another), (_BATCHED, batched)]
    seconds: dict[str, list[float]] = {_SEQUENTIAL: [], _BATCHED: []}
    answers: dict[str, list[Answer]] = {}
    for _ in range(settings.rounds):
        for name, run in contenders:
            engine.reset_caches()
            started = time.monotonic()
            answers[name] = run()
            seconds[name].append(time.monotonic() - started)
        contenders.reverse()  # so that a machine's drift falls on both alike

    tokens = {name: sum(len(answer.tokens) for answer in answers[name]) for name in seconds}
    for name, times in seconds.items():
        print(f"{name:<18} {median(times):7.2f} s {tokens[name] / median(times):8.1f} tokens/s")
    pairs = zip(seconds[_SEQUENTIAL], seconds[_BATCHED], strict=True)
    speedups = [sequential / batch for sequential, batch in pairs]
    same = sum(a.tokens == b.tokens for a, b in zip(*answers.values(), strict=True))
    comparison = Comparison(median(speedups), speedups)
    print(f"\n{len(chats)} chats {_verdict(comparison)}, with {same}/{len(chats)} the same.")
    if settings.out:
        figures = {
            "model_id": options.model_id,
            "backend": backend.name,
            "threads": backend.threads,
            "max_new_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "cached": False,
            "rounds": settings.rounds,
            "ignore_eos": settings.ignore_eos,
            "batch": {
                "chats": len(chats),
                "tokens": tokens,
                "seconds": seconds,
                "speedup": comparison.ratio,
                "comparison": comparison.as_json(),
                "same_answers": same,
            },
        }
        write_json(settings.out / "bench.json", figures, cases=[])


def _verdict(comparison: Comparison) -> str:
    sooner = f"finish {comparison.ratio:.2f} times sooner in a batch"
    if comparison.is_different is None:
        return f"{sooner} (no spread: use --rounds 5)"
    verdict = sooner if comparison.is_different else "show no difference in a batch"
    return f"{verdict} ({comparison.spread} by round)"
