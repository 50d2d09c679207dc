"""What the target computed for one answered request, and its file."""

from dataclasses import dataclass, fields
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.files import write_atomically

_HEADER = {"format": "tgi-eagle-features", "format_version": "1"}


@dataclass(frozen=True)
class Features:
    """The answer rows are the last ones: those at which the target's input was its own token."""

    tokens: Tensor  # [rows]
    rotary_positions: Tensor  # [3, rows]
    aux: Tensor  # [rows, boundaries * hidden_size]
    final: Tensor  # [answer rows, hidden_size], the input of the target's output projection
    image_positions: Tensor  # [image rows]
    image_embeddings: Tensor  # [image rows, hidden_size]

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.final)

    def save(self, path: Path) -> None:
        tensors = {field.name: getattr(self, field.name).contiguous() for field in fields(self)}
        write_atomically(path, save(tensors, metadata=_HEADER))

    @classmethod
    def load(cls, path: Path) -> "Features":
        try:
            with safe_open(path, "pt") as file:
                if file.metadata() != _HEADER:
                    raise SetupError(f"{path}: not a features file of a version that we read")
                return cls(**{field.name: file.get_tensor(field.name) for field in fields(cls)})
        except (OSError, SafetensorError) as error:
            raise SetupError(f"{path}: {one_line(error)}; delete it to capture it anew") from error
