"""The settings of a DSpark draft, and the tensors that follow from them."""

from typing import Literal, Self

from pydantic import Field, model_validator

from tgi_eagle.drafts.config import Shapes, linear_shapes
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig

MARKOV_TABLE = "markov_head.markov_w1.weight"
MARKOV_OUTPUT = "markov_head.markov_w2"
CONFIDENCE = "confidence_head.proj"


class DSparkConfig(DFlashConfig):
    kind: Literal["dspark"]
    sample_from_anchor: bool = True
    markov_rank: int = Field(ge=0, le=2**16)  # 0: it has no Markov head
    # What the confidence head reads, if there is one. It is trained for other servers' sake: here,
    # the planner calibrates the probabilities of whole paths.
    confidence_inputs: Literal["state", "state_and_markov"] | None = None

    @model_validator(mode="after")
    def _check_confidence(self) -> Self:
        if self.confidence_inputs == "state_and_markov" and not self.markov_rank:
            raise ValueError("confidence_inputs names a Markov head, but markov_rank is 0")
        return self

    @property
    def confidence_width(self) -> int:
        reads_markov = self.confidence_inputs == "state_and_markov"
        return self.hidden_size + reads_markov * self.markov_rank

    def tensor_shapes(self) -> Shapes:
        shapes = super().tensor_shapes()
        if self.markov_rank:
            shapes[MARKOV_TABLE] = (self.vocab_size, self.markov_rank)
            shapes |= linear_shapes(MARKOV_OUTPUT, self.draft_vocab_size, self.markov_rank, False)
        if self.confidence_inputs:
            shapes |= linear_shapes(CONFIDENCE, 1, self.confidence_width, bias=True)
        return shapes
