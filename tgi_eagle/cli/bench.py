"""`tgi-eagle bench`: what the draft gains on a file of requests, one stream at a time."""

import asyncio
import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Option

from router_adapter.batcher import Batcher
from router_adapter.errors import RouterError
from router_adapter.jobs import ChatMessage, Job
from router_adapter.launcher import launch
from tgi_eagle.cli import flags
from tgi_eagle.cli.bench_baseline import transformers_answer
from tgi_eagle.cli.bench_report import Contender, results_table
from tgi_eagle.cli.bench_serving import measure_serving
from tgi_eagle.cli.process import configure_logging
from tgi_eagle.cli.shard import shard_command
from tgi_eagle.cli.timing import TimedAnswer, timed_answer
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.memory import peak_memory_bytes
from tgi_eagle.core.options import DEFAULT_SPECULATE, MAX_SPECULATE, ModelOptions
from tgi_eagle.core.shipped import HELD_OUT_REQUESTS
from tgi_eagle.train.data import Row, read_rows

_DEFAULT_SIZES = (DEFAULT_SPECULATE, 7)
_WARM_UP_TOKENS = 8


@flags.model_options(flags.TARGET, flags.DRAFT)
def bench(
    options: ModelOptions,
    data: Annotated[
        Path,
        Option(help="A JSONL file of `messages` rows.", show_default="16 held-out pictures"),
    ] = HELD_OUT_REQUESTS,
    limit: Annotated[int | None, Option(min=1, help="Use only the first rows.")] = None,
    max_new_tokens: Annotated[int, Option(min=2)] = 128,
    speculate: Annotated[
        list[int] | None,
        Option(
            envvar="SPECULATE",
            min=1,
            max=MAX_SPECULATE,
            help="Draft nodes a step; may repeat.",
            show_default=" and ".join(map(str, _DEFAULT_SIZES)),
        ),
    ] = None,
    transformers: Annotated[bool, Option(help="Time transformers' generate as well.")] = True,
    serving: Annotated[
        bool, Option("--serving", help="Instead, time HTTP and a second question about a picture.")
    ] = False,
) -> None:
    """Time greedy answers with the draft, without it, and from transformers, side by side."""
    configure_logging(verbose=False)
    rows = read_rows(data, limit)
    if serving:
        if speculate and len(speculate) > 1:
            raise SetupError("--serving takes one --speculate")
        options = replace(options, speculate=speculate[0] if speculate else None)
        print(asyncio.run(measure_serving(options, [_job(row, max_new_tokens) for row in rows])))
        return
    sizes = sorted(set(speculate or _DEFAULT_SIZES))
    options = replace(options, speculate=max(sizes))
    plain = Contender("plain", 0)
    outside = Contender("transformers", None) if transformers else None
    ours = [plain, *(Contender(f"speculate {size}", size) for size in sizes)]
    contenders = [outside, *ours] if outside else ours
    setting = asyncio.run(_measure(options, rows, max_new_tokens, contenders))

    tokens = sum(len(answer.tokens) for answer in plain.answers)
    print(f"{setting}; {len(rows)} requests, {tokens / len(rows):.0f} tokens an answer\n")
    Console(highlight=False).print(results_table(contenders, plain, outside))


def _job(row: Row, max_new_tokens: int, speculate: int | None = None) -> Job:
    messages = [ChatMessage(m.role, m.parts) for m in row.read_question()]
    return Job(messages=messages, max_new_tokens=max_new_tokens, speculate=speculate)


async def _measure(
    options: ModelOptions, rows: list[Row], max_new_tokens: int, contenders: list[Contender]
) -> str:
    """Fills the contenders in, and describes the setting."""
    progress = Console(stderr=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as outside:
        async with (
            launch(shard_command(options)) as drafting,
            launch(shard_command(options.without_draft())) as plain,
        ):
            runner = _Runner(options, drafting, plain, outside)
            for contender in reversed(contenders):
                await runner.answer(contender, rows[0], min(_WARM_UP_TOKENS, max_new_tokens))
            for number, row in enumerate(rows):
                if progress.is_terminal:
                    progress.print(f"Request {number + 1} of {len(rows)}", style="dim")
                # Turns rotate, so that a machine's drift falls on everyone alike.
                turn = number % len(contenders)
                for contender in contenders[turn:] + contenders[:turn]:
                    contender.answers.append(await runner.answer(contender, row, max_new_tokens))
            for contender in contenders:
                contender.peak_memory_bytes = await runner.peak_memory_bytes(contender)
            status = drafting.shard.model
    return f"{status.model_id} on the {status.backend} backend, {status.threads} threads"


@dataclass(frozen=True)
class _Runner:
    """Sends each contender's requests to its process."""

    options: ModelOptions
    drafting: Batcher
    plain: Batcher
    outside: Executor

    async def answer(self, contender: Contender, row: Row, max_new_tokens: int) -> TimedAnswer:
        job = _job(row, max_new_tokens, contender.speculate)
        try:
            if batcher := self._batcher(contender):
                await batcher.shard.clear()  # or a later contender would find the prompt cached
                return await timed_answer(batcher, job)
            return await self._ask_transformers(job)
        except RouterError as error:
            raise SetupError(f"{row.location}: {error}") from error

    async def peak_memory_bytes(self, contender: Contender) -> int:
        if batcher := self._batcher(contender):
            return (await batcher.shard.status()).peak_memory_bytes
        return await asyncio.wrap_future(self.outside.submit(peak_memory_bytes))

    async def _ask_transformers(self, job: Job) -> TimedAnswer:
        try:
            return await asyncio.wrap_future(
                self.outside.submit(transformers_answer, self.options, job)
            )
        except Exception as error:  # its process may even have been killed for its memory
            raise SetupError(
                f"transformers failed, and --no-transformers leaves it out: {one_line(error)}"
            ) from error

    def _batcher(self, contender: Contender) -> Batcher | None:
        if contender.speculate is None:
            return None
        return self.drafting if contender.speculate else self.plain
