"""Streams one answer from a shard to the terminal, and reports its speed."""

import asyncio
import re
import secrets
import sys

from rich.console import Console
from rich.style import Style

from router_adapter.jobs import ChatMessage, Grammar, Job, Sampling, Update, VideoFile
from router_adapter.launcher import launch
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import LOOKUP, SELF_DRAFT, ModelOptions
from tgi_eagle.generate.settings import GenerateSettings
from tgi_eagle.generate.timing import TimedAnswer, timed_answer
from tgi_eagle.shard.main import shard_program

_DRAFTED = Style(color="green")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_SOURCES = {LOOKUP: "lookup", SELF_DRAFT: "the model's 4-bit copy"}


def stream_answer(
    options: ModelOptions,
    settings: GenerateSettings,
    prompt: str,
    images: list[bytes],
    videos: list[bytes],
    compare: bool,
) -> None:
    """`compare` answers again from a shard with no draft."""
    messages = [ChatMessage("user", [*images, *map(VideoFile, videos), prompt])]
    if settings.system:
        messages.insert(0, ChatMessage("system", [settings.system]))
    job = Job(
        messages=messages,
        max_new_tokens=settings.max_new_tokens,
        sampling=Sampling(
            do_sample=settings.temperature != 0,
            temperature=settings.temperature or 1.0,
            seed=secrets.randbits(64) if settings.seed is None else settings.seed,
        ),
        grammar=Grammar("json", settings.schema) if settings.schema else None,
    )
    asyncio.run(_generate(options, job, compare))


async def _generate(options: ModelOptions, job: Job, compare: bool) -> None:
    notes = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    if notes.is_terminal:
        notes.print(f"Loading {options.model_id} (downloaded on first use)...", style="dim")
    async with launch(shard_program(options)) as batcher:
        status = batcher.shard.model
        if compare and not status.speculate:
            raise SetupError("--compare needs a draft, and none is at work")
        answer = await timed_answer(batcher, job, _Printer().show)
        print("\n" if sys.stdout.isatty() else "", flush=True)
        source = _SOURCES.get(status.draft, "the draft")
        if status.speculate and answer.speculation:
            notes.print(
                f"{answer.speculation.tokens_per_step:.2f} tokens a step: ",
                f"{answer.speculation.accepted} of {len(answer.tokens)} tokens came from {source}",
                sep="",
            )
        notes.print(_speed(f"With {source}" if status.speculate else "Without the draft", answer))
    if compare:
        async with launch(shard_program(options.without_draft())) as batcher:
            plain = await timed_answer(batcher, job)
        notes.print(_speed(f"Without {source}", plain))
        notes.print(_verdict(answer, plain), style="bold")


def _speed(label: str, answer: TimedAnswer) -> str:
    return (
        f"{label + ':':<18} {answer.tokens_per_second:5.1f} tokens a second, "
        f"first token after {answer.first_token_seconds:.2f} s"
    )


def _verdict(answer: TimedAnswer, plain: TimedAnswer) -> str:
    same = "the same answer" if answer.tokens == plain.tokens else "but the answers DIFFER"
    if not plain.tokens_per_second:
        return f"Too short to time, {same}"
    return f"{answer.tokens_per_second / plain.tokens_per_second:.2f} times the speed, {same}"


class _Printer:
    """Writes directly: this runs between two steps, and rich's layout would slow them."""

    def __init__(self) -> None:
        console = Console()
        self._terminal = console.is_terminal
        self._colour = console.color_system is not None and not console.no_color
        self._started = False

    def show(self, update: Update) -> None:
        pieces = [(token.text, token.drafted) for token in update.tokens if not token.special]
        for text, drafted in [*pieces, (update.ending.unsent if update.ending else "", False)]:
            text = text if self._started else text.lstrip()
            self._started |= bool(text)
            if self._terminal:  # a model's text must not command the terminal
                text = _CONTROL_CHARACTERS.sub("\ufffd", text)
            sys.stdout.write(_DRAFTED.render(text) if drafted and self._colour else text)
        sys.stdout.flush()
