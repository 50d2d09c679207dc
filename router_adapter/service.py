"""What the routes call: the operator's limits, then images and videos, then the batcher."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from router_adapter.admission import Admission
from router_adapter.batcher import Batcher
from router_adapter.errors import InvalidRequestError, RouterError
from router_adapter.jobs import Answer, Job, Update
from router_adapter.media import image_urls, video_urls, with_media
from router_adapter.settings import Settings
from router_adapter.ticket import Ticket
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire.transport import VIDEO_REVISION

MAX_CHARACTERS = 2_000_000  # the shard's limit, which is cheaper to hold before the text is sent
_STATUS_SECONDS = 1


class Service:
    def __init__(
        self, batcher: Batcher, settings: Settings, sampling_defaults: Mapping[str, Any] = {}
    ) -> None:
        self.batcher = batcher
        self.settings = settings
        self.sampling_defaults = dict(sampling_defaults)  # for OpenAI's routes
        self.metrics = batcher.metrics
        # Kept, so that they can be told while the shard restarts.
        self.model = self._latest_status = batcher.shard.model
        self.limits = batcher.shard.limits
        self.payload_limit, bytes_in_flight = settings.byte_limits(self.model.takes_videos)
        self.admission = Admission(settings.max_concurrent_requests, bytes_in_flight)
        self.names = list(dict.fromkeys(settings.served_model_name)) or [self.model.model_id]
        if shared := set(settings.served_model_name) & set(self.model.adapters):
            raise InvalidRequestError(f"--served-model-name {min(shared)} is an adapter's name")

    @property
    def learns(self) -> bool:
        """Whether the shard stores its traffic. One that has restarted may have other flags."""
        with suppress(RouterError):
            return self.batcher.shard.model.HasField("learning")
        return self._latest_status.HasField("learning")

    async def status(self) -> eagle.StatusResponse:
        """As it is now, or as it last was if the shard is stuck or restarting."""
        with suppress(RouterError):
            shard = self.batcher.shard
            self._latest_status = await shard.status(with_history=True, seconds=_STATUS_SECONDS)
        return self._latest_status

    def adapter_named(self, name: str) -> str | None:
        """As in TGI, any name means the one model. Beside adapters, a typo must not."""
        is_base = not self.model.adapters or name in ("", "tgi", self.model.model_id, *self.names)
        return None if is_base else name

    def reply_name(self, name: str) -> str:
        return name if name in (*self.names, *self.model.adapters) else self.names[0]

    async def generate(self, ticket: Ticket, *jobs: Job) -> AsyncGenerator[Update]:
        """As `Batcher.generate`."""
        prepared = [await self._prepare(ticket, job) for job in jobs]
        async with aclosing(self.batcher.generate(*prepared)) as updates:
            yield await anext(updates)
            async for update in updates:
                ticket.note(update, jobs[0].choices)
                yield update
        self.metrics.successes.inc()

    async def answers(self, ticket: Ticket, *jobs: Job) -> list[Answer]:
        """The whole answer of each choice, in order."""
        steps: dict[int, list[Update]] = {}
        answers: dict[int, Answer] = {}
        async with aclosing(self.generate(ticket, *jobs)) as updates:
            await anext(updates)
            async for update in updates:
                steps.setdefault(update.choice, []).append(update)
                if update.ending:
                    own = steps.pop(update.choice)
                    tokens = [token for step in own for token in step.tokens]
                    answers[update.choice] = Answer(
                        tokens, own[0].prompt, update.ending, update.prompt_text
                    )
        return [answers[choice] for choice in sorted(answers)]

    async def tokenize(self, ticket: Ticket, job: Job) -> eagle.TokenizeResponse:
        tokens = await self.batcher.tokenize(await self._prepare(ticket, job))
        self.metrics.successes.inc()
        return tokens

    def check_limit(self, asked: int, setting: str, things: str) -> None:
        if asked > (limit := getattr(self.settings, setting)):
            flag = setting.replace("_", "-")
            raise InvalidRequestError(f"{asked} {things} exceed the limit of {limit} (--{flag})")

    def check_characters(self, characters: int) -> None:
        if characters > MAX_CHARACTERS:
            raise InvalidRequestError(
                f"the prompt exceeds the limit of {MAX_CHARACTERS:,} characters"
            )

    async def _prepare(self, ticket: Ticket, job: Job) -> Job:
        self.check_limit(job.choices, "max_best_of", "choices")
        self.check_limit(len(job.stop), "max_stop_sequences", "stop sequences")
        self.check_limit(job.top_n_tokens, "max_top_n_tokens", "top tokens")
        self.check_characters(job.characters)
        if job.adapter is not None and job.adapter not in self.model.adapters:
            known = ", ".join(self.model.adapters) or "none"
            raise InvalidRequestError(
                f"there is no adapter {job.adapter[:200]!r}; loaded: {known}",
                cause="there is no such adapter",
            )
        if job.grammar and self.settings.disable_grammar_support:
            raise InvalidRequestError("grammars and tools are off (--disable-grammar-support)")
        images, videos = len(image_urls(job)), len(video_urls(job))
        self._check_media(images, videos)
        job = replace(job, received=ticket.received)
        if not images and not videos:
            return job
        claim_bytes = partial(self.admission.memory.take, claims=ticket.claims)
        return await with_media(job, self.settings, self.payload_limit, claim_bytes)

    def _check_media(self, images: int, videos: int) -> None:
        model = self.model
        if images and not model.takes_images:
            raise InvalidRequestError("this model takes text only, and the request has an image")
        if videos and model.takes_images and model.revision < VIDEO_REVISION:
            raise InvalidRequestError("a video needs a newer shard")
        if videos and not model.takes_videos:
            raise InvalidRequestError("video is not supported by this model")
        if images > model.max_images:
            raise InvalidRequestError(f"{images} images exceed the limit of {model.max_images}")
        if videos > model.max_videos:
            raise InvalidRequestError(f"{videos} videos exceed the limit of {model.max_videos}")
