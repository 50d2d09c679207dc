"""TGI's reply headers."""

from collections.abc import Sequence

from router_adapter.jobs import Answer
from router_adapter.service import Service


def compute_headers(service: Service, characters: int) -> dict[str, str]:
    return {"x-compute-type": service.model.backend, "x-compute-characters": str(characters)}


def timing_headers(service: Service, characters: int, answers: Sequence[Answer]) -> dict[str, str]:
    """They describe the answer that took longest."""
    ending = max((answer.ending for answer in answers), key=lambda ending: sum(ending.timings))
    timings = ending.timings
    seconds = {
        "x-total-time": sum(timings),
        "x-validation-time": timings.validation,
        "x-queue-time": timings.queue,
        "x-inference-time": timings.inference,
        "x-time-per-token": ending.seconds_per_token,
    }
    return {
        **compute_headers(service, characters),
        **{name: str(int(1000 * value)) for name, value in seconds.items()},
        "x-compute-time": f"{sum(timings):.6f}",
        "x-prompt-tokens": str(ending.prompt_tokens),
        "x-generated-tokens": str(ending.generated_tokens),
    }
