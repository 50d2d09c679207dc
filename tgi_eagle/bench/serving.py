"""The serving benchmark: requests over HTTP, with speculative decoding and without."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from tgi_eagle.bench import report
from tgi_eagle.bench.advice import advice
from tgi_eagle.bench.caveats import caveats, pause_caveats
from tgi_eagle.bench.chart import write_chart
from tgi_eagle.bench.external import connect
from tgi_eagle.bench.padding import padded
from tgi_eagle.bench.results import BenchRequest, Case
from tgi_eagle.bench.runner import Runner
from tgi_eagle.bench.settings import BenchSettings
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import NO_DRAFT, ModelOptions
from tgi_eagle.core.shipped import held_out_requests
from tgi_eagle.inputs.dataset.rows import read_rows
from tgi_eagle.inputs.video import Video, VideoSampling

_TABLE_COLUMNS = 140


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
            ignore_eos=settings.ignore_eos,
        )
        for number, row in enumerate(rows)
    ]
    for request in requests:
        _check_videos(request, settings)
    if settings.pause and not any(request.has_picture for request in requests):
        raise SetupError("--pause needs a request with a picture")
    if settings.out:
        settings.out.mkdir(parents=True, exist_ok=True)
    asyncio.run(_run(options, settings, sizes, _by_context(requests, settings, options)))


def _check_videos(request: BenchRequest, settings: BenchSettings) -> None:
    for video in (p for each in request.messages for p in each.parts if isinstance(p, Video)):
        if video.sampling != VideoSampling():
            raise SetupError(
                f"{request.location}: a benchmark samples all videos alike; "
                "give --video-fps and --video-max-frames instead of the row's own"
            )
        if settings.server and not settings.cached:
            raise SetupError(
                f"{request.location}: another server would find this video in its cache, "
                "so --server takes videos only with --cached"
            )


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
    cases, pause, shortest = [], None, next(iter(by_context.values()))
    async with AsyncExitStack() as stack:
        external = [  # first, since a wrong URL should not wait for our shards to load
            await stack.enter_async_context(connect(address, options.model_id, settings, shortest))
            for address in settings.servers
        ]
        runner = await Runner.start(stack, options, sizes, settings.offline_contenders, external)
        model = runner.online[0].shard.model
        chosen = options.quantize or options.dtype
        name = f"{model.model_id} in {chosen}" if chosen else model.model_id
        print(f"{name} on the {model.backend} backend, {model.threads} threads")
        metrics = await runner.online[0].metrics()
        weight_bytes = int(metrics["decoder_weight_bytes"]) if options.num_shard == 1 else 0
        if weight_bytes:
            share = weight_bytes / (2 * metrics["decoder_parameters"])
            print(f"Its decoder's weights take {weight_bytes / 1e6:.0f} MB, {share:.3f} of 16 bits")
        for server in external:
            print(f"{server.name}: {server.model} at {server.url}")
            if refused := ", ".join(server.refused_fields):
                _print_notes([f"{server.name} refuses {refused}, so its own defaults hold."])
        print()
        for context, requests in by_context.items():
            for streams in settings.streams:
                case = Case(streams, context, rounds=settings.rounds, cached=settings.cached)
                await runner.run(case, requests)
                console.print(report.table(case))
                _print_notes(caveats(case))
                cases.append(case)
        if settings.pause:
            pause = await runner.pauses(shortest, settings.rounds, settings.pause_tokens)
            console.print(report.pause_table(pause))
            _print_notes(pause_caveats(pause))
        for case in cases:
            print(advice(case))
        if settings.serving:
            print(await runner.second_questions(shortest))
    if settings.out:
        setup = {
            "model_id": model.model_id,
            "backend": model.backend,
            "threads": model.threads,
            "dtype": options.dtype,
            "quantize": options.quantize,
            "decoder_weight_bytes": weight_bytes or None,
            "max_new_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "cached": settings.cached,
            "rounds": settings.rounds,
            "ignore_eos": settings.ignore_eos,
            "servers": {
                each.name: {"url": each.url, "model": each.model, "refused": each.refused_fields}
                for each in external
            },
        }
        report.write_json(settings.out / "bench.json", setup, cases, pause)
        write_chart(settings.out / "bench.svg", name, cases)


def _print_notes(notes: list[str]) -> None:
    if notes:
        print("".join(f"Note: {note}\n" for note in notes))
