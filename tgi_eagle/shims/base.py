"""What a shim consists of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from PIL import Image
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights
from tgi_eagle.shims.checkpoint import Checkpoint
from tgi_eagle.shims.prompt import PlacedImage, PromptImage, linear_layout

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class VisionParts:
    """What a family's vision side is built from."""

    checkpoint: Checkpoint
    config: Any  # transformers' config for the whole model
    tokenizer: Any
    weights: Weights
    backend: Backend
    max_image_edge: int | None

    def image_processor(self, kind: Any) -> Any:
        try:
            return kind.from_pretrained(self.checkpoint.folder)
        except (OSError, ValueError) as error:
            self.checkpoint.require("preprocessor_config.json")
            self.checkpoint.check_for_transformers(
                "preprocessor_config.json", "processor_config.json"
            )
            raise SetupError(f"{self.checkpoint.folder}: {one_line(error)}") from error

    def module(self, prefix: str, build: Callable[[], Module]) -> Module:
        """One of transformers' modules, on the device, filled from the tensors under `prefix`."""
        with no_init_weights():
            module = build().float().eval().requires_grad_(False)
        for name, tensor in module.state_dict().items():
            # Some releases of transformers nest SigLIP one level deeper.
            stored = f"{prefix}.{name.removeprefix('vision_model.')}"
            tensor.copy_(self.weights.get(stored, *tensor.shape))
        for weight in module.parameters():  # buffers, such as rotary frequencies, stay float32
            weight.data = weight.data.to(self.backend.dtype)
        return module.to(self.backend.device)


class Vision(ABC):
    """How a family's images become placeholder tokens, embeddings and positions."""

    bidirectional: ClassVar[bool] = False  # whether the rows of an image all see each other
    marker: str  # what the chat template writes for an image

    def __init__(self, parts: VisionParts) -> None:
        self.placeholder_id: int = parts.config.image_token_id
        self.placeholder: str = parts.tokenizer.convert_ids_to_tokens(self.placeholder_id)
        if self.placeholder is None:
            raise ValueError(f"the tokenizer has no token for image_token_id {self.placeholder_id}")
        self._max_image_edge = parts.max_image_edge
        self._backend = parts.backend

    def _on_device(self, pixels: Tensor) -> Tensor:
        return self._backend.upload(pixels).to(self._backend.dtype)

    @abstractmethod
    def resize(self, picture: Image.Image) -> Image.Image:
        """The image processor's first step, to the bit, without its four full-size copies."""

    @abstractmethod
    def prepare(self, picture: Image.Image) -> PromptImage:
        """Runs the processor's other steps. The tower runs when the features are first needed."""

    def rotary_layout(self, images: list[PlacedImage]) -> RotaryLayout:
        return linear_layout


@dataclass(frozen=True)
class Shim:
    describe_decoder: Callable[[Any], DecoderSpec]  # from transformers' config
    # From the starts of stored tensor names, in any published layout, to those of a text-only
    # Llama (`model.`, `lm_head.`) and to `tower.` and `projector.`.
    renames: Mapping[str, str]
    vision: Callable[[VisionParts], Vision] | None = None
