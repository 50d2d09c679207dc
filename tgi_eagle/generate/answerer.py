"""Runs a batch job's items through an engine in this process, for the rows of its output."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tgi_eagle.api.client import USUAL_BATCH_SIZE, EngineClient
from tgi_eagle.api.options import Options
from tgi_eagle.api.requests import RequestBuilder
from tgi_eagle.backends.precision import DTYPES
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.engine.request import Request
from tgi_eagle.generate.answer_file import AnswerRow
from tgi_eagle.generate.settings import GenerateSettings
from tgi_eagle.generate.sources import Item
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.rows import digest
from tgi_eagle.inputs.video import Video


class Answerer:
    def __init__(self, options: ModelOptions, settings: GenerateSettings) -> None:
        engine = load_engine(replace(options, max_concurrent_requests=USUAL_BATCH_SIZE))
        target = engine.target
        self._takes_images = target.input_processor.takes_images
        self._client = EngineClient(engine)
        self._requests = RequestBuilder(target)
        self._system = settings.system
        self._options = Options(
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            seed=settings.seed,
            schema=settings.schema,
        )
        engine.limits.check(self._requests.without_prompt(self._options))
        # All that shapes an answer. The draft does not, nor where the model is stored.
        model = [target.fingerprint, target.input_processor.template.source]
        precision: list[object] = [options.dtype, options.kv_cache_dtype, options.max_image_edge]
        if target.precision.name not in DTYPES:  # `dtype` does not tell the others
            precision.append(target.precision.name)
        if options.video_fps or options.video_max_frames:  # so that other files keep their hashes
            precision.append([options.video_fps, options.video_max_frames])
        self.settings_hash = digest([model, precision, self._system, self._options])

    def answer(self, items: Iterable[Item]) -> Iterator[AnswerRow]:
        """A row for each item, in order."""
        labels: deque[dict[str, Any]] = deque()  # of the items that are under way
        input_hashes: dict[int, str] = {}  # by index

        def build(item: Item) -> Request:
            labels.append(item.label)
            messages = item.read()
            input_hashes[item.label["index"]] = item.digest(messages)
            if item.lacks_its_image and self._takes_images:
                raise RequestError("it has an <image> mark, but no `image` or `images`")
            return self._requests.from_messages(self._with_system(messages), self._options)

        for answer in self._client.run_batch(items, build):
            label = labels.popleft()
            yield {
                **label,
                "text": None if answer.error else answer.text,
                "finish_reason": answer.finish_reason,
                "completion_tokens": len(answer.tokens),
                "error": answer.error,
                "input_hash": input_hashes.pop(label["index"], None),
                "settings_hash": self.settings_hash,
            }

    def _with_system(self, messages: list[Message[bytes | Video]]) -> list[Message[bytes | Video]]:
        if not self._system:
            return messages
        if messages[0].role == "system":
            return [Message("system", [self._system, "\n\n", *messages[0].parts]), *messages[1:]]
        return [Message("system", [self._system]), *messages]
