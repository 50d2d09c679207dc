"""What a checkpoint says about generating: its sampling defaults, and where an answer ends."""

from typing import Any

from tgi_eagle.core.errors import SetupError
from tgi_eagle.loading.checkpoint import Checkpoint

_FILE = "generation_config.json"


def read_generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.read_json(_FILE) if checkpoint.has(_FILE) else {}


def read_eos_token_ids(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> frozenset[int]:
    """Every id that any file names: a fine-tune often has its end of turn in only one of them."""
    settings, vocab_size = checkpoint.read_json("config.json"), config.get_text_config().vocab_size
    # From the file, since transformers fills a gap with its class's default, here some other token.
    named = [
        (_FILE, read_generation_config(checkpoint).get("eos_token_id")),
        ("config.json", settings.get("eos_token_id")),
        ("config.json", (settings.get("text_config") or {}).get("eos_token_id")),
        ("tokenizer_config.json", tokenizer.eos_token_id),
    ]
    union: set[int] = set()
    for name, given in named:
        if given is None:
            continue
        ids = given if isinstance(given, list) else [given]
        if not all(type(token) is int for token in ids):
            raise SetupError(
                f"{checkpoint.folder / name}: eos_token_id must hold token ids, not {given!r}"
            )
        # Configs keep ids from the model that they were copied from, which can never be sampled.
        union.update(token for token in ids if 0 <= token < vocab_size)
    return frozenset(union)
