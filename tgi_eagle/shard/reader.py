"""Reads protobuf requests as the engine's."""

import json
from collections.abc import Collection, Sequence

from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.grammar import Constraint, GrammarCompiler, Notation
from tgi_eagle.engine.request import Request, SamplingParams, Watermark
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.inputs.video_files import has_video_header
from tgi_eagle.shard.chunks import Part, read_parts
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

_NOTATIONS: dict[int, Notation] = {v3.GRAMMAR_TYPE_JSON: "json", v3.GRAMMAR_TYPE_REGEX: "regex"}
_HEALTH_PROBE_ID = 2**64 - 1  # TGI's router checks health by generating a token under this id


class RequestReader:
    """Does the slow parts (images, videos, grammars), so call it on any thread but the engine's."""

    def __init__(self, engine: Engine, watermark: Watermark) -> None:
        # What was agreed with the router at warm-up, which may be less than the engine can do.
        self.max_total_tokens = engine.limits.max_total_tokens
        self.max_input_tokens = self.max_total_tokens - 1
        self._input_processor = engine.target.input_processor
        self._vocab_size = engine.target.spec.vocab_size
        self._grammars = GrammarCompiler(engine.target)
        self._watermark = watermark
        self._adapters = {name: number for number, name in enumerate(engine.target.adapters, 1)}

    def read(self, message: v3.Request, options: eagle.Options, prompt: Prompt) -> Request:
        chooser, stopping = message.parameters, message.stopping_parameters
        self._check_token_ids("logit_bias", options.logit_bias)
        self._check_token_ids("stop_token_ids", options.stop_token_ids)
        sampling = SamplingParams(
            do_sample=chooser.do_sample,
            seed=chooser.seed,
            temperature=chooser.temperature or 1.0,
            top_k=chooser.top_k,
            top_p=chooser.top_p or 1.0,
            typical_p=chooser.typical_p or 1.0,
            repetition_penalty=chooser.repetition_penalty or 1.0,
            tgi_frequency_penalty=chooser.frequency_penalty,
            frequency_penalty=options.answer_count_penalty,
            presence_penalty=options.answer_presence_penalty,
            watermark=self._watermark if chooser.watermark else None,
            min_p=options.min_p,
            logit_bias=dict(options.logit_bias),
        )
        return Request(
            prompt,
            max_new_tokens=stopping.max_new_tokens,
            sampling=sampling,
            stop_sequences=tuple(stopping.stop_sequences),
            ignore_eos=stopping.ignore_eos_token,
            top_n_tokens=message.top_n_tokens,
            speculate=options.speculate if options.HasField("speculate") else None,
            grammar=self._grammar(chooser, options),
            prompt_logprobs=message.prefill_logprobs,
            # TGI sends a chat's `model` here, and means the base model by any other name.
            adapter=self._adapters.get(message.adapter_id, 0),
            prompt_top_n_tokens=message.top_n_tokens if options.prompt_top_tokens else 0,
            min_tokens=options.min_tokens,
            stop_token_ids=frozenset(options.stop_token_ids),
            skip_special_tokens=not options.keep_special_tokens,
            store=not options.no_store and message.id != _HEALTH_PROBE_ID,
        )

    def read_prompt(
        self, message: v3.Request, options: eagle.Options, parts: Sequence[Part]
    ) -> Prompt:
        if options.prompt_token_ids:
            return self._input_processor.from_token_ids(options.prompt_token_ids)
        return self.encode_input(message, parts, self.max_input_tokens)

    def encode_input(
        self, message: v3.Request, parts: Sequence[Part], max_tokens: int | None = None
    ) -> Prompt:
        """`parts` are the message's input chunks, or what a chat has become."""
        self._refuse_videos_sent_as_images(parts)
        return self._input_processor.encode(
            parts or [message.inputs],
            message.add_special_tokens,
            message.truncate or None,
            max_tokens,
        )

    def render_chat(self, check: eagle.CheckRequest) -> list[Part]:
        chat = [
            Message(m.role, read_parts(m.content), json.loads(m.extra_json or "{}"))
            for m in check.messages
        ]
        return self._input_processor.template.render(
            chat,
            json.loads(check.tools_json or "null"),
            open_answer=check.chat_ending == eagle.CHAT_ENDING_NEW_TURN,
            continue_final_message=check.chat_ending == eagle.CHAT_ENDING_OPEN,
            variables=json.loads(check.template_variables_json or "null"),
        )

    def check_lengths(self, request: Request) -> None:
        prompt, answer = len(request.prompt.tokens), request.max_new_tokens
        if prompt > self.max_input_tokens:
            raise RequestError(
                f"{prompt} prompt tokens exceed the limit of {self.max_input_tokens} "
                "(--max-input-tokens)"
            )
        if prompt + answer > self.max_total_tokens:
            raise RequestError(
                f"{prompt} prompt tokens and {answer} new tokens exceed the limit of "
                f"{self.max_total_tokens} total tokens (--max-total-tokens)"
            )

    def _refuse_videos_sent_as_images(self, parts: Sequence[Part]) -> None:
        images = (part for part in parts if isinstance(part, bytes))
        for number, image in enumerate(images, 1):
            if not has_video_header(image):
                continue
            if self._input_processor.takes_videos:
                raise RequestError(f"image {number} is a video; give it as `video_url` or --video")
            raise RequestError(f"image {number} is a video, and this model takes none")

    def _check_token_ids(self, field: str, token_ids: Collection[int]) -> None:
        if (token := max(token_ids, default=0)) >= self._vocab_size:
            raise RequestError(
                f"`{field}` has the token id {token}, and the last is {self._vocab_size - 1}"
            )

    def _grammar(
        self, chooser: v3.NextTokenChooserParameters, options: eagle.Options
    ) -> Constraint | None:
        notation = "lark" if options.lark_grammar else _NOTATIONS.get(chooser.grammar_type)
        if notation is None and chooser.grammar:
            raise RequestError(f"`grammar_type` {chooser.grammar_type} is not supported")
        return notation and self._grammars.compile(notation, chooser.grammar)
