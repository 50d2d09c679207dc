"""Refuses the flags of `train` that a kind of draft would ignore."""

from collections.abc import Collection

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.train.settings import BLOCK_FIELDS, DraftShape, TrainSettings

_ANY_SHAPE = ("drafter", "draft_vocab_size", "layers")
_EAGLE_SHAPE = (*_ANY_SHAPE, "lookback", "image_rows", "mrope")
# The fields of `DraftShape` that each kind has.
_SHAPES = {
    "eagle3": (*_EAGLE_SHAPE, "parallel_heads", "eagle31_norms"),
    "eagle1": (*_EAGLE_SHAPE, "parallel_heads"),
    "peagle": (*_EAGLE_SHAPE, "eagle31_norms", "block_size"),
    "dflash": (*_ANY_SHAPE, "lookback", "block_size"),
    "dspark": (*_ANY_SHAPE, "lookback", "block_size", "markov_rank"),
    "medusa": _ANY_SHAPE,
}


def check_flags(
    kind: str,
    shape: DraftShape,
    settings: TrainSettings,
    given: Collection[str],  # the fields that the command line names
    init: str | None = None,
) -> None:
    unrolls, is_block = KINDS[kind].unrolls, KINDS[kind].has_anchors
    applies = {name: not init and name in _SHAPES[kind] for name in vars(shape)} | {
        "drafter": shape.drafter == kind,
        # A new Medusa draft takes it as its number of heads.
        "unroll_steps": unrolls or (kind == "medusa" and not init),
        "mix_hidden_states": unrolls,
        "anchors": is_block,
    }
    values, defaults = vars(shape) | vars(settings), vars(DraftShape()) | vars(TrainSettings())
    subject = f"--init {init}, a draft of kind {kind}" if init else f"--drafter {kind}"
    for name, does_apply in applies.items():
        # Released commands may name a flag with its default, and must keep working.
        is_named = name in given and (is_block or name in BLOCK_FIELDS)
        if not does_apply and (is_named or values[name] != defaults[name]):
            flag = ("no-" if values[name] is False else "") + name.replace("_", "-")
            raise SetupError(f"--{flag} does not apply to {subject}")
    if kind == "dflash" and shape.block_size == 1:
        raise SetupError("--block-size must be 2 or more for dflash, whose anchor guesses nothing")
