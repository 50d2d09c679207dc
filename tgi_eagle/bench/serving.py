"""The serving benchmark: requests over HTTP, with speculative decoding and without."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from tgi_eagle.bench import report
from tgi_eagle.bench.padding import padded
from tgi_eagle.bench.results import BenchRequest, Case
from tgi_eagle.bench.runner import Runner
from tgi_eagle.bench.settings import BenchSettings
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import NO_DRAFT, ModelOptions
from tgi_eagle.core.shipped import held_out_requests
from tgi_eagle.inputs.dataset.rows import read_rows

_TABLE_COLUMNS = 120


def bench_serving(options: ModelOptions, settings: BenchSettings, sizes: list[int | None]) -> None:
    """Each of the tree `sizes` is a contender. None stands for auto."""
    if options.draft == NO_DRAFT:
        raise SetupError("--draft none leaves nothing to compare")
    settings.check()
    rows = read_rows(settings.data or _default_data(options), settings.limit)
    requests = [
        BenchRequest(
            location=row.location,
            messages=row.read_question(),
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            seed=number,
        )
        for number, row in enumerate(rows)
    ]
    if settings.out:
        settings.out.mkdir(parents=True, exist_ok=True)
    asyncio.run(_run(options, settings, sizes, _by_context(requests, settings, options)))


def _default_data(options: ModelOptions) -> Path:
    from tgi_eagle.engine.builder import resolved
    from tgi_eagle.loading.stored import open_model

    options = resolved(options)
    return held_out_requests(open_model(options.model_id, options.revision).shim.vision is not None)


def _by_context(
    requests: list[BenchRequest], settings: BenchSettings, options: ModelOptions
) -> dict[int | None, list[BenchRequest]]:
    if not settings.context:
        return {None: requests}
    from tgi_eagle.engine.builder import open_target, resolved

    target = open_target(replace(resolved(options), num_shard=1))
    return {
        tokens: [padded(request, tokens, target) for request in requests]
        for tokens in sorted(settings.context)
    }


async def _run(
    options: ModelOptions,
    settings: BenchSettings,
    sizes: list[int | None],
    by_context: dict[int | None, list[BenchRequest]],
) -> None:
    console = Console(highlight=False, markup=False, width=max(_TABLE_COLUMNS, Console().width))
    cases = []
    async with AsyncExitStack() as stack:
        runner = await Runner.start(stack, options, sizes, settings.offline_contenders)
        model = runner.online[0].shard.model
        print(f"{model.model_id} on the {model.backend} backend, {model.threads} threads\n")
        for context, requests in by_context.items():
            for streams in settings.streams:
                case = Case(streams, context)
                await runner.run(case, requests, settings.rounds, settings.cached)
                console.print(report.table(case))
                cases.append(case)
        for case in cases:
            print(report.advice(case))
        if settings.serving:
            print(await runner.second_questions(next(iter(by_context.values()))))
    if settings.out:
        setup = {
            "model_id": model.model_id,
            "backend": model.backend,
            "threads": model.threads,
            "max_new_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "cached": settings.cached,
        }
        report.write_json(settings.out / "bench.json", setup, cases)
        report.write_chart(settings.out / "bench.svg", model.model_id, cases)
