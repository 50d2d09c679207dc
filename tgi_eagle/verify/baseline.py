"""The same model as transformers runs it, to compare with. It shares none of our decoder."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from torch import Tensor

from tgi_eagle.inputs.chat import Message, join_system_text, merge_same_role
from tgi_eagle.inputs.images import decode_image, within_edge
from tgi_eagle.loading.checkpoint import SETTINGS_FILES, Checkpoint
from tgi_eagle.loading.generation_config import read_eos_token_ids


class _QwenProcessor(transformers.Qwen2_5_VLProcessor):
    """Takes no video processor, which would need torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
        pass


class Baseline:
    def __init__(
        self,
        model_id: str,
        revision: str | None,
        max_image_edge: int | None,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        config = transformers.AutoConfig.from_pretrained(model_id, revision=revision)
        self._sees = hasattr(config, "vision_config")
        self._max_image_edge = max_image_edge
        kind: Any = transformers.AutoModelForCausalLM
        if self._sees:
            kind = transformers.AutoModelForImageTextToText
        self.model = kind.from_pretrained(model_id, revision=revision, dtype=dtype).to(device)
        self._processor = _processor(model_id, revision, config.model_type, self._sees)
        if isinstance(self._processor.chat_template, str):
            self._processor.chat_template = self._processor.chat_template.removeprefix("\ufeff")
        tokenizer = self._processor.tokenizer if self._sees else self._processor
        checkpoint = Checkpoint.locate(model_id, revision, SETTINGS_FILES)
        # None of the checkpoint's own sampling defaults, and the same ends of an answer as ours.
        self.model.generation_config = transformers.GenerationConfig(
            eos_token_id=sorted(read_eos_token_ids(checkpoint, config, tokenizer)) or None
        )

    def inputs(self, messages: Sequence[Message[bytes]]) -> Any:
        processor, edge = self._processor, self._max_image_edge
        # Idefics3 takes the limit as its size; the other families get a smaller picture.
        resizes = self._sees and hasattr(processor.image_processor, "max_image_size")
        pictures = [
            within_edge(decode_image(part), None if resizes else edge)
            for message in messages
            for part in message.parts
            if isinstance(part, bytes)
        ]
        try:
            text = self._render(messages)
        except TemplateError:
            text = self._render(merge_same_role(messages))
        images: dict[str, Any] = {"images": [pictures]} if pictures else {}
        if pictures and resizes and edge:
            images["size"] = {"longest_edge": edge}
        inputs = processor(text=[text], add_special_tokens=False, return_tensors="pt", **images)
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

    def _render(self, messages: Sequence[Message[bytes]]) -> Any:
        chat = [
            {**message.extra, "role": message.role, "content": self._content(message.parts)}
            for message in join_system_text(messages)
        ]
        return self._processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def _content(self, parts: list[str | bytes]) -> Any:
        if not self._sees:
            return "".join(map(str, parts))
        return [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
        ]


def _processor(model_id: str, revision: str | None, model_type: str, sees: bool) -> Any:
    if not sees:
        return transformers.AutoTokenizer.from_pretrained(model_id, revision=revision)
    if model_type != "qwen2_5_vl":
        processor = transformers.AutoProcessor.from_pretrained(
            model_id, revision=revision, backend="pil"
        )
    else:
        settings, _ = _QwenProcessor.get_processor_dict(model_id, revision=revision)
        processor = _QwenProcessor(  # type: ignore[no-untyped-call]
            transformers.Qwen2VLImageProcessorPil.from_pretrained(
                model_id, revision=revision or "main"
            ),
            transformers.AutoTokenizer.from_pretrained(model_id, revision=revision),
            None,
            chat_template=settings.get("chat_template"),
        )
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor
