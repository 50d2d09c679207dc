"""The settings of a P-EAGLE draft, and the tensors that follow from them."""

from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from tgi_eagle.drafts.config import Few, Shapes
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig

MASK_STATE = "mask_hidden"  # stands in for the aux states


class PEagleConfig(EagleConfig):
    kind: Literal["peagle"]
    block_size: Few  # the newest token and the masks. Each guesses the token after it
    mask_token_id: NonNegativeInt

    @model_validator(mode="after")
    def _check_block(self) -> Self:
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"mask_token_id must be below the vocabulary's {self.vocab_size}")
        if self.parallel_heads:
            raise ValueError("parallel_heads must be 0, for P-EAGLE")
        return self

    def tensor_shapes(self) -> Shapes:
        states = len(self.aux_boundaries) * self.target_hidden_size
        return super().tensor_shapes() | {MASK_STATE: (1, 1, states)}
