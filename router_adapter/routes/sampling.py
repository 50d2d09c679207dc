"""The sampling fields of OpenAI's routes, with vLLM's additions."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveFloat

from router_adapter.errors import InvalidRequestError
from router_adapter.jobs import Job, Sampling
from router_adapter.routes import bodies
from router_adapter.routes.bodies import Json
from router_adapter.routes.unsupported import ANSWER_CHANGING_FIELDS

MAX_BIAS = 100.0

_CHECKPOINT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _as_biases(value: Any) -> Any:
    """As in vLLM, a bias is clamped. JSON has only strings for keys."""
    if not isinstance(value, dict):
        return value
    biases = {}
    for token, bias in value.items():
        if not (token.isascii() and token.isdecimal() and len(token) < 10):
            raise ValueError("each key must be a token id")
        if type(bias) not in (int, float) or bias != bias:
            raise ValueError("each bias must be a number")
        biases[int(token)] = max(-MAX_BIAS, min(bias, MAX_BIAS))
    return biases


class SamplingBody(bodies.Body):
    unsupported = ANSWER_CHANGING_FIELDS
    absent_if_empty: ClassVar[tuple[str, ...]] = (
        "logit_bias",
        "response_format",
        "tool_choice",
        "tools",
    )

    model: str = ""
    user: str = ""  # a label for the caller's own records
    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float = Field(1.0, ge=0)
    min_p: bodies.ShareOrZero = 0.0
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 or -1: all
    top_p: bodies.ShareOrZero = 1.0
    frequency_penalty: bodies.Penalty = 0.0
    presence_penalty: bodies.Penalty = 0.0
    repetition_penalty: PositiveFloat = 1.0
    logit_bias: Annotated[dict[int, float], BeforeValidator(_as_biases)] = Field(
        default_factory=dict
    )
    stop: bodies.StopSequences = Field(default_factory=list)
    stop_token_ids: bodies.Items[bodies.CountOrZero] = Field(default_factory=list)
    ignore_eos: bool = False
    min_tokens: bodies.CountOrZero = 0
    skip_special_tokens: bool = True
    speculate: bodies.CountOrZero | None = None
    store: bodies.Store = True

    def with_defaults(self, defaults: Json) -> Self:
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})

    def sampling_job(self) -> Job:
        """A job that still lacks its prompt and length."""
        return Job(
            sampling=self._sampling(),
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
            skip_special_tokens=self.skip_special_tokens,
            speculate=self.speculate,
            store=self.store,
        )

    def _sampling(self) -> Sampling:
        sampling = Sampling.from_body(self)
        if self.seed is not None:
            sampling = replace(sampling, seed=self.seed % 2**64)
        if self.temperature == 0 or self.top_p == 0:  # greedy: the top token is in every nucleus
            return replace(sampling, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0)
        return replace(sampling, do_sample=True, top_k=max(self.top_k, 0))


def checkpoint_defaults(generation_config_json: str) -> Json:
    """The sampling fields that a checkpoint's generation_config.json sets."""
    config = json.loads(generation_config_json or "{}")
    defaults = {name: config[name] for name in _CHECKPOINT_FIELDS if config.get(name) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    for name, value in defaults.items():
        try:
            SamplingBody.model_validate({name: value})
        except ValueError:
            raise InvalidRequestError(
                f"generation_config.json: `{name}` cannot be {value!r} (--generation-config)"
            ) from None
    return defaults
