"""The same model as transformers runs it, to compare with. It shares none of our decoder."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from torch import Tensor

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.chat import Message, join_system_text, merge_same_role
from tgi_eagle.inputs.chat_template import template_part
from tgi_eagle.inputs.images import decode_image, within_edge
from tgi_eagle.inputs.video import Video, VideoSampling
from tgi_eagle.loading.checkpoint import SETTINGS_FILES, Checkpoint
from tgi_eagle.loading.generation_config import read_eos_token_ids
from tgi_eagle.verify.baseline_processor import load_processor
from tgi_eagle.verify.baseline_videos import BaselineVideos
from tgi_eagle.verify.float_model import load_float_model

Chat = Sequence[Message[bytes]] | Sequence[Message[bytes | Video]]


class Baseline:
    def __init__(
        self,
        options: ModelOptions,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        model_id, revision = options.model_id, options.revision
        config = transformers.AutoConfig.from_pretrained(model_id, revision=revision)
        self._sees = hasattr(config, "vision_config")
        self._max_image_edge = options.max_image_edge
        self._video_flags = VideoSampling(options.video_fps, options.video_max_frames)
        kind: Any = transformers.AutoModelForCausalLM
        if self._sees:
            kind = transformers.AutoModelForImageTextToText
        self.model = load_float_model(kind, config, model_id, revision, dtype).to(device)
        if self._sees:
            self._processor = load_processor(model_id, revision, config.model_type)
        else:
            self._processor = transformers.AutoTokenizer.from_pretrained(
                model_id, revision=revision
            )
        if isinstance(self._processor.chat_template, str):
            self._processor.chat_template = self._processor.chat_template.removeprefix("\ufeff")
        tokenizer = self._processor.tokenizer if self._sees else self._processor
        self._checkpoint = checkpoint = Checkpoint.locate(model_id, revision, SETTINGS_FILES)
        # None of the checkpoint's own sampling defaults, and the same ends of an answer as ours.
        self.model.generation_config = transformers.GenerationConfig(
            eos_token_id=sorted(read_eos_token_ids(checkpoint, config, tokenizer)) or None
        )

    def inputs(self, messages: Chat) -> Any:
        chat: Sequence[Message[Any]] = messages
        try:
            text = self._render(chat)
        except TemplateError:
            text = self._render(merge_same_role(chat))
        media = [part for message in chat for part in message.parts if not isinstance(part, str)]
        inputs = self._process(text, media)
        if "pixel_attention_mask" in inputs and len(set(map(type, media))) > 1:
            # SmolVLM's returns both kinds of tile under one name, and videos overwrite images.
            alone = [
                self._process("<video>" if isinstance(p, Video) else "<image>", [p]) for p in media
            ]
            for name in ("pixel_values", "pixel_attention_mask"):
                inputs[name] = torch.cat([each[name] for each in alone], dim=1)
        return inputs.to(self.model.device)

    def greedy(self, inputs: Any, max_new_tokens: int, **options: Any) -> list[int]:
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, **options)
        tokens: list[int] = output[0, inputs["input_ids"].shape[1] :].tolist()
        return tokens

    def text(self, tokens: list[int]) -> str:
        return str(self._processor.decode(tokens, skip_special_tokens=True))

    def logprobs(self, inputs: Any, answer: list[int]) -> Tensor:
        """Leads `generate` along an answer, as far as it goes. `[tokens, vocab_size]`."""
        rows: list[Tensor] = []

        def lead(history: Tensor, logits: Tensor) -> Tensor:
            token = answer[len(rows)]
            rows.append(logits[0].log_softmax(0).cpu())
            forced = torch.full_like(logits, -torch.inf)
            forced[0, token] = 0
            return forced

        self.greedy(inputs, len(answer), logits_processor=[lead])
        return torch.stack(rows)

    @cached_property
    def _videos(self) -> BaselineVideos:
        return BaselineVideos(
            self._checkpoint, self.model.config, self._video_flags, self._max_image_edge
        )

    def _process(self, text: str, media: list[bytes | Video]) -> Any:
        processor, edge = self._processor, self._max_image_edge
        # Idefics3 takes the limit as its size; the other families get a smaller picture.
        resizes = self._sees and hasattr(processor.image_processor, "max_image_size")
        pictures = [
            within_edge(decode_image(part), None if resizes else edge)
            for part in media
            if isinstance(part, bytes)
        ]
        options: dict[str, Any] = {"images": [pictures]} if pictures else {}
        if pictures and resizes and edge:
            options["images_kwargs"] = {"size": {"longest_edge": edge}}
        if videos := [self._videos.sample(part) for part in media if isinstance(part, Video)]:
            processor.video_processor = self._videos.processor
            options["videos"] = [frames for frames, _ in videos]
            metadata = [metadata for _, metadata in videos]
            options["videos_kwargs"] = {"video_metadata": metadata, "do_sample_frames": False}
        try:
            return processor(text=[text], add_special_tokens=False, return_tensors="pt", **options)
        except ValueError as error:
            raise RequestError(f"transformers cannot process it: {one_line(error)}") from error

    def _render(self, messages: Sequence[Message[Any]]) -> Any:
        chat = [
            {**message.extra, "role": message.role, "content": self._content(message.parts)}
            for message in join_system_text(messages)
        ]
        return self._processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def _content(self, parts: list[Any]) -> Any:
        return list(map(template_part, parts)) if self._sees else "".join(map(str, parts))
