"""Walks a compiled grammar without a model, over the tiny models' vocabulary."""

import psutil
import torch
from tokenizers import pre_tokenizers

from tests.support.checkpoints import EOS_IDS, TOKEN

RUNAWAY = "a?" * 100_000  # llguidance takes minutes and gigabytes over this regex

_BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_SPELLINGS = {token: spelling for spelling, token in TOKEN.items()}


def allowed_tokens(constraint):
    return constraint.masked(torch.zeros(len(TOKEN))).isfinite().nonzero().flatten().tolist()


def fits(grammar, text):
    """Whether the masks lead through all of `text`, and then allow it to end."""
    constraint = grammar.copy()
    rest = "".join(piece for piece, _ in _BYTE_LEVEL.pre_tokenize_str(text))
    while rest:
        # Where the text is forced, only its usual tokens are allowed.
        fitting = [t for t in allowed_tokens(constraint) if rest.startswith(_SPELLINGS[t])]
        if not fitting:
            return False
        constraint.advance(fitting[0])
        rest = rest.removeprefix(_SPELLINGS[fitting[0]])
    return min(EOS_IDS) in allowed_tokens(constraint)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
