"""The benchmark's outside baseline: transformers' `generate` in float32, in its own process."""

import time
from functools import cache
from typing import Any

from router_adapter.jobs import Job
from tgi_eagle.cli.timing import TimedAnswer
from tgi_eagle.core.options import ModelOptions


class _Clock:
    """A streamer that notes when the prompt and then each token is handed over."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@cache
def _load(options: ModelOptions) -> tuple[Any, Any]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers import AutoProcessor as Processor

    name, revision = options.model_id, options.revision
    sees = hasattr(AutoConfig.from_pretrained(name, revision=revision), "vision_config")
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    model = kind.from_pretrained(name, revision=revision, dtype=torch.float32)
    return model, Processor.from_pretrained(name, revision=revision, backend="pil")


def transformers_answer(options: ModelOptions, job: Job) -> TimedAnswer:
    """Greedy, with none of the checkpoint's own sampling defaults."""
    model, processor = _load(options)
    started, clock = time.perf_counter(), _Clock()
    inputs = _inputs(processor, job, options.max_image_edge)
    output = model.generate(
        **inputs,
        max_new_tokens=job.max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        streamer=clock,
    )
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    return TimedAnswer(tokens, clock.times[1] - started, clock.times[-1] - clock.times[1])


def _inputs(processor: Any, job: Job, max_image_edge: int | None) -> Any:
    from tgi_eagle.shims.images import decode_image, within_edge

    sees = hasattr(processor, "image_processor")
    # Idefics3 takes the limit as its size; the other families get a smaller picture.
    resizes = sees and hasattr(processor.image_processor, "max_image_size")
    pictures = [
        within_edge(decode_image(part), None if resizes else max_image_edge)
        for message in job.messages
        for part in message.parts
        if isinstance(part, bytes)
    ]
    chat = [
        {
            "role": message.role,
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in message.parts
            ]
            if sees
            else "".join(map(str, message.parts)),
        }
        for message in job.messages
    ]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    images: dict[str, Any] = {"images": [pictures]} if pictures else {}
    if pictures and resizes and max_image_edge:
        images["size"] = {"longest_edge": max_image_edge}
    return processor(text=text, add_special_tokens=False, return_tensors="pt", **images)
