"""The settings of a Medusa draft, and the tensors that follow from them."""

from typing import Literal

from tgi_eagle.drafts.config import HEAD, DraftConfig, Few, Shapes, residual_head_shapes


class MedusaConfig(DraftConfig):
    kind: Literal["medusa"]
    heads: Few
    head_layers: Few

    def tensor_shapes(self) -> Shapes:
        return residual_head_shapes(
            self.heads, self.head_layers, self.target_hidden_size, bias=True
        )

    def optional_shapes(self) -> Shapes:
        names = [HEAD, *(f"heads.{head}.{HEAD}" for head in range(self.heads))]
        return dict.fromkeys(names, (self.draft_vocab_size, self.target_hidden_size))
