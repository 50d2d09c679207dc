"""What the routes call: the operator's limits, then images, then the batcher."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from router_adapter.batcher import Batcher
from router_adapter.errors import InvalidRequestError
from router_adapter.images import image_urls, with_images
from router_adapter.jobs import Answer, Job, Update
from router_adapter.settings import Settings
from tgi_eagle.wire import eagle_pb2 as eagle


class Service:
    def __init__(self, batcher: Batcher, settings: Settings) -> None:
        self.batcher = batcher
        self.settings = settings
        self.metrics = batcher.metrics
        # Kept, so that they can be told while the shard restarts.
        self.model = batcher.shard.model
        self.limits = batcher.shard.limits

    async def generate(self, *jobs: Job) -> AsyncGenerator[Update]:
        """As `Batcher.generate`."""
        self._check(len(jobs), "max_client_batch_size", "prompts")
        prepared = [await self._prepare(job) for job in jobs]
        async with aclosing(self.batcher.generate(*prepared)) as updates:
            async for update in updates:
                yield update
        self.metrics.successes.inc()

    async def answers(self, *jobs: Job) -> list[Answer]:
        """The whole answer of each choice, in order."""
        steps: dict[int, list[Update]] = {}
        answers: dict[int, Answer] = {}
        async with aclosing(self.generate(*jobs)) as updates:
            await anext(updates)
            async for update in updates:
                steps.setdefault(update.choice, []).append(update)
                if update.ending:
                    own = steps.pop(update.choice)
                    tokens = [token for step in own for token in step.tokens]
                    answers[update.choice] = Answer(tokens, own[0].prompt, update.ending)
        return [answers[choice] for choice in sorted(answers)]

    async def tokenize(self, job: Job) -> eagle.TokenizeResponse:
        tokens = await self.batcher.tokenize(await self._prepare(job))
        self.metrics.successes.inc()
        return tokens

    async def _prepare(self, job: Job) -> Job:
        self._check(job.choices, "max_best_of", "choices")
        self._check(len(job.stop), "max_stop_sequences", "stop sequences")
        self._check(job.top_n_tokens, "max_top_n_tokens", "top tokens")
        if job.adapter is not None and job.adapter not in self.model.adapters:
            known = ", ".join(self.model.adapters) or "none"
            raise InvalidRequestError(f"there is no adapter {job.adapter[:200]!r}; loaded: {known}")
        if job.grammar and self.settings.disable_grammar_support:
            raise InvalidRequestError("grammars and tools are off (--disable-grammar-support)")
        images = len(image_urls(job))
        if images and not self.model.takes_images:
            raise InvalidRequestError("this model takes text only, and the request has an image")
        if images > self.model.max_images:
            raise InvalidRequestError(
                f"{images} images exceed the limit of {self.model.max_images}"
            )
        return await with_images(job, self.settings) if images else job

    def _check(self, asked: int, setting: str, things: str) -> None:
        if asked > (limit := getattr(self.settings, setting)):
            flag = setting.replace("_", "-")
            raise InvalidRequestError(f"{asked} {things} exceed the limit of {limit} (--{flag})")
