"""`tgi-eagle bench`: what speculation gains on a file of requests."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from typer import BadParameter, Option

from tgi_eagle.bench import report
from tgi_eagle.bench.results import BenchRequest, Case
from tgi_eagle.cli import flags
from tgi_eagle.cli.capture import DATA_HELP
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import NO_DRAFT, USUAL_SPECULATE, ModelOptions
from tgi_eagle.core.shipped import held_out_requests
from tgi_eagle.inputs.dataset.rows import read_rows

_LLAMA_CPP_KINDS = ("f16", "bf16", "q8_0")


@dataclass(frozen=True)
class Plan:
    data: Path | None = None
    limit: int | None = None
    max_new_tokens: int = 128
    temperature: float = 0.0
    streams: tuple[int, ...] = (1,)
    context: tuple[int, ...] = ()
    rounds: int = 1
    cached: bool = False
    transformers: bool = False
    llama_cpp: str = ""
    serving: bool = False
    out: Path | None = None

    @property
    def rivals(self) -> list[str]:
        kinds = [f"llama.cpp {kind}" for kind in self.llama_cpp.split(",") if kind]
        return ["transformers"] * self.transformers + kinds + ["engine alone"] * self.serving


def _counts(meaning: str) -> Any:
    return Annotated[
        Any, Option(help=meaning, parser=flags.numbers, metavar="N,N,...", show_default=False)
    ]


def _switch(name: str, meaning: str) -> Any:
    return Annotated[bool, Option(name, help=meaning)]


_PLAN: flags.Flags = {
    "data": Annotated[
        Path | None, Option(help=DATA_HELP, show_default="held-out pictures, or text prompts")
    ],
    "limit": Annotated[int | None, Option(min=1, help="Use only the first rows.")],
    "max_new_tokens": Annotated[int, Option(min=2)],
    "temperature": Annotated[float, Option(min=0, callback=flags.finite, help="0 is greedy.")],
    "streams": _counts("Requests at once; each number is a case. One by default."),
    "context": _counts("Pad the prompts to this many tokens; each number is a case."),
    "rounds": Annotated[int, Option(min=1, help="Passes over the requests.")],
    "cached": _switch("--cached", "Have each prompt in the caches, to time decoding alone."),
    "transformers": _switch("--transformers", "Time transformers' generate as well."),
    "llama_cpp": Annotated[
        str, Option(help="And llama.cpp, at f16, bf16 or q8_0, with commas between.")
    ],
    "serving": _switch("--serving", "And the engine without HTTP, and second questions."),
    "out": Annotated[Path | None, Option(help="A folder for bench.json and bench.svg.")],
}


def _sizes(text: str) -> list[int | None]:
    sizes = list(dict.fromkeys(map(flags.tree_size, text.split(","))))
    if 0 in sizes:
        raise BadParameter("plain decoding is always timed.")
    return sizes


@flags.model_options(flags.TARGET, flags.RANKS, flags.DRAFT, flags.GPU)
@flags.gathered("plan", Plan, _PLAN)
def bench(
    options: ModelOptions,
    plan: Plan,
    speculate: Annotated[
        Any,
        Option(
            envvar="SPECULATE", parser=_sizes, metavar="N|auto,...", help="Each is a contender."
        ),
    ] = "auto",
    synthetic: Annotated[
        Literal["8b", "135m"] | None, Option(help="Instead, time single passes on random weights.")
    ] = None,
) -> None:
    """Replay requests over HTTP, with speculation and without, in turns."""
    configure_logging(verbose=False)
    if synthetic:
        from tgi_eagle.bench.synthetic import time_passes

        if plan != Plan() or options.draft or options.num_shard > 1:
            raise SetupError(
                "--synthetic takes only --speculate, --backend, --dtype and the GPU's flags"
            )
        print("\n\n".join(time_passes(synthetic, n or USUAL_SPECULATE, options) for n in speculate))
        return
    _check(plan, options)
    questions = [
        BenchRequest(row.location, row.read_question(), plan.max_new_tokens, plan.temperature, seed)
        for seed, row in enumerate(read_rows(plan.data or _usual_data(options), plan.limit))
    ]
    if plan.out:
        plan.out.mkdir(parents=True, exist_ok=True)
    asyncio.run(_run(options, plan, speculate, _by_context(questions, plan, options)))


def _usual_data(options: ModelOptions) -> Path:
    from tgi_eagle.engine.builder import resolved
    from tgi_eagle.loading.stored import open_model

    options = resolved(options)
    return held_out_requests(open_model(options.model_id, options.revision).shim.vision is not None)


def _check(plan: Plan, options: ModelOptions) -> None:
    if options.draft == NO_DRAFT:
        raise SetupError("--draft none leaves nothing to compare")
    if not all(1 <= streams <= 1024 for streams in plan.streams):
        raise SetupError("--streams must be from 1 to 1024")
    if plan.rivals and (plan.temperature or plan.cached or 1 not in plan.streams):
        raise SetupError(f"{plan.rivals[0]} is timed on one greedy stream only, without --cached")
    if plan.llama_cpp and not set(plan.llama_cpp.split(",")) <= set(_LLAMA_CPP_KINDS):
        raise SetupError(f"--llama-cpp takes {', '.join(_LLAMA_CPP_KINDS)}")
    if plan.llama_cpp and not (find_spec("llama_cpp") and find_spec("gguf")):
        raise SetupError("--llama-cpp needs `pip install 'tgi-eagle[bench]'`")


def _by_context(
    questions: list[BenchRequest], plan: Plan, options: ModelOptions
) -> dict[int | None, list[BenchRequest]]:
    if not plan.context:
        return {None: questions}
    from tgi_eagle.bench.padding import padded
    from tgi_eagle.engine.builder import open_target, resolved

    target = open_target(replace(resolved(options), num_shard=1))
    return {n: [padded(each, n, target) for each in questions] for n in sorted(plan.context)}


async def _run(
    options: ModelOptions,
    plan: Plan,
    sizes: list[int | None],
    by_context: dict[int | None, list[BenchRequest]],
) -> None:
    from tgi_eagle.bench.runner import Runner

    console, cases = Console(highlight=False, markup=False, width=max(120, Console().width)), []
    async with AsyncExitStack() as stack:
        runner = await Runner.start(stack, options, sizes, plan.rivals)
        model = runner.online[0].shard.model
        setting = {"model_id": model.model_id, "backend": model.backend, "threads": model.threads}
        print(f"{model.model_id} on the {model.backend} backend, {model.threads} threads\n")
        for context, questions in by_context.items():
            for streams in plan.streams:
                cases.append(case := Case(streams, context))
                await runner.run(case, questions, plan.rounds, plan.cached)
                console.print(report.table(case))
        print(*map(report.advice, cases), sep="\n")
        if plan.serving:
            print(await runner.second_questions(next(iter(by_context.values()))))
    if plan.out:
        asked = {
            "max_new_tokens": plan.max_new_tokens,
            "temperature": plan.temperature,
            "cached": plan.cached,
        }
        report.write_json(plan.out / "bench.json", setting | asked, cases)
        report.write_chart(plan.out / "bench.svg", model.model_id, cases)
