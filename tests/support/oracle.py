"""What transformers computes for a checkpoint, in float32."""

import io
from dataclasses import dataclass
from unittest import mock

import torch
import transformers
from PIL import Image

from tests.support.checkpoints import ALL_VISION_FAMILIES, QWEN_VISION_FAMILIES, model_class

# The classes of the whole processor and of its parts for images and for videos.
_VIDEO_PROCESSORS = {
    "qwen2_vl": ("Qwen2VLProcessor", "Qwen2VLImageProcessorPil", "Qwen2VLVideoProcessor"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessorPil", "Qwen2VLVideoProcessor"),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil", "Qwen3VLVideoProcessor"),
    "smolvlm": ("SmolVLMProcessor", "SmolVLMImageProcessorPil", "SmolVLMVideoProcessor"),
}


@dataclass
class Pass:
    logits: torch.Tensor  # [rows, vocab]
    residuals: list[torch.Tensor]  # the input of each layer and of the final norm, [rows, hidden]
    final: torch.Tensor  # the output of the final norm
    positions: torch.Tensor  # [3, rows]


class Oracle:
    def __init__(self, folder, family):
        self.family = family
        self.model = model_class(family).from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = self._processor(folder) if family in ALL_VISION_FAMILIES else None

    def _processor(self, folder):
        tokenizer, template = self.tokenizer, {"chat_template": self.tokenizer.chat_template}
        if self.family == "gemma3":
            images = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
            return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16, **template)
        if self.family == "idefics3":
            images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
            return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, **template)
        kind, images, videos = (getattr(transformers, n) for n in _VIDEO_PROCESSORS[self.family])
        options = template | ({"image_seq_len": 4} if self.family == "smolvlm" else {})
        images = images.from_pretrained(folder)
        if transformers.utils.is_torchvision_available():
            return kind(images, tokenizer, videos.from_pretrained(folder), **options)
        # It insists on a video processor, which the tests of pictures can do without.
        with mock.patch.object(kind, "check_argument_for_proper_class"):
            return kind(images, tokenizer, None, **options)

    def inputs(self, parts):
        """The model's inputs for one user turn of text and image bytes."""
        if self.processor is None:
            chat = [{"role": "user", "content": "".join(parts)}]
            return self.tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
        return self.processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=False,
            return_tensors="pt",
        )

    def greedy(self, parts, max_new_tokens, **options):
        inputs = self.inputs(parts)
        output = self.model.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, **options
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    @torch.no_grad()
    def run(self, parts, answer):
        """One cache-free pass over the prompt and then the tokens of `answer`."""
        inputs = dict(self.inputs(parts))
        inputs.pop("attention_mask", None)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer]).long()], dim=1)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer)))

        decoder, residuals, seen = self.model.get_decoder(), [], {}
        if self.family in QWEN_VISION_FAMILIES:
            self.model.model.rope_deltas = None  # or it would reuse the last prompt's
        hooks = [
            *(
                module.register_forward_pre_hook(lambda _, args: residuals.append(args[0][0]))
                for module in [*decoder.layers, decoder.norm]
            ),
            decoder.norm.register_forward_hook(lambda _, args, out: seen.update(final=out[0])),
            decoder.rotary_emb.register_forward_pre_hook(
                lambda _, args, named: seen.update(positions=named.get("position_ids", *args[1:2])),
                with_kwargs=True,
            ),
        ]
        logits = self.model(**inputs, use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        positions = seen["positions"].reshape(-1, len(logits)).expand(3, -1)
        return Pass(logits, residuals, seen["final"], positions)
