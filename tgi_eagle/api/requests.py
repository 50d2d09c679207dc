"""Input processing: turns a chat and its options into the engine's request."""

import secrets
from collections.abc import Collection
from dataclasses import replace

from tgi_eagle.api.chats import Chat, read_chat
from tgi_eagle.api.options import Options
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.grammar import Constraint, GrammarCompiler
from tgi_eagle.engine.request import Request, SamplingParams, Watermark
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.inputs.video import Video
from tgi_eagle.loading.target import Target

_WATERMARK = Watermark(ModelOptions.watermark_gamma, ModelOptions.watermark_delta)


class RequestBuilder:
    """Its methods take options that `check_options` has passed."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._grammars = GrammarCompiler(target)

    def build(self, chat: Chat, options: Options) -> Request:
        return self.from_messages(read_chat(chat), options)

    def from_messages(self, messages: list[Message[bytes | Video]], options: Options) -> Request:
        request = self.without_prompt(options)  # first, since pictures take far longer
        return replace(request, prompt=self._prompt(messages, options))

    def without_prompt(self, options: Options) -> Request:
        """Raises for the options that no chat could be answered with."""
        self._check_token_ids("logit_bias", options.get("logit_bias", {}))
        stop_token_ids = frozenset(options.get("stop_token_ids", ()))
        self._check_token_ids("stop_token_ids", stop_token_ids)
        return Request(
            Prompt([]),
            max_new_tokens=options.get("max_new_tokens", 256),
            sampling=_sampling_params(options),
            stop_sequences=tuple(options.get("stop", ())),
            ignore_eos=options.get("ignore_eos", False),
            top_n_tokens=options.get("top_logprobs", 0),
            speculate=options.get("speculate"),
            grammar=self._grammar(options),
            prompt_logprobs=options.get("prompt_logprobs", False),
            adapter=self._adapter_number(options.get("adapter")),
            min_tokens=options.get("min_tokens", 0),
            stop_token_ids=stop_token_ids,
            skip_special_tokens=options.get("skip_special_tokens", True),
        )

    def _prompt(self, messages: list[Message[bytes | Video]], options: Options) -> Prompt:
        ends_with_answer = messages[-1].role == "assistant"
        processor = self._target.input_processor
        parts = processor.template.render(
            messages,
            continue_final_message=bool(options.get("continue_final_message", ends_with_answer)),
            variables=options.get("chat_template_kwargs"),
        )
        return processor.encode(parts, add_special_tokens=False)

    def _check_token_ids(self, name: str, token_ids: Collection[int]) -> None:
        last = self._target.spec.vocab_size - 1
        if (token := max(token_ids, default=0)) > last:
            raise RequestError(f"`{name}` has the token id {token}, and the last is {last}")

    def _grammar(self, options: Options) -> Constraint | None:
        schema, regex = options.get("schema"), options.get("regex")
        if schema is not None and regex is not None:
            raise RequestError("give `schema` or `regex`, not both")
        if schema is not None:
            return self._grammars.compile("json", str(schema))
        return None if regex is None else self._grammars.compile("regex", regex)

    def _adapter_number(self, name: str | None) -> int:
        loaded = self._target.adapters
        if name is None:
            return 0
        if name not in loaded:
            raise RequestError(
                f"there is no adapter {name!r}; `lora_adapters` loaded {list(loaded) or 'none'}"
            )
        return loaded.index(name) + 1


def _sampling_params(options: Options) -> SamplingParams:
    seed, temperature = options.get("seed"), options.get("temperature", 0.0)
    sampling = SamplingParams(
        do_sample=True,
        seed=secrets.randbits(64) if seed is None else seed,
        temperature=temperature or 1.0,
        top_k=max(options.get("top_k", 0), 0),  # vLLM also writes -1 for all
        top_p=options.get("top_p", 1.0),
        min_p=options.get("min_p", 0.0),
        typical_p=options.get("typical_p", 1.0),
        repetition_penalty=options.get("repetition_penalty", 1.0),
        frequency_penalty=options.get("frequency_penalty", 0.0),
        presence_penalty=options.get("presence_penalty", 0.0),
        logit_bias=options.get("logit_bias", {}),
        watermark=_WATERMARK if options.get("watermark") else None,
    )
    if temperature:
        return sampling
    # At a temperature of 0 one token has all the probability, so no filter can remove it.
    return replace(sampling, do_sample=False, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0)
