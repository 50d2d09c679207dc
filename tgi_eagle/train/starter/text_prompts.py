"""Prompts of text alone."""

import json
from collections.abc import Iterator
from random import Random

from tgi_eagle.train.starter.templates import Filler, Table, read_table, shuffled_forever

_SYSTEM_SHARE = 0.1


def text_rows(seed: int) -> Iterator[Table]:
    """Endless, and no two alike."""
    rng = Random(f"text {seed}")
    families = read_table("text_prompts")
    subjects = {
        name: shuffled_forever(family.get("subjects", "\n").splitlines(), rng)
        for name, family in families.items()
    }
    names = [name for name, family in families.items() for _ in range(family.get("weight", 1))]
    seen = set()
    for name in shuffled_forever(names, rng):
        row = _compose(families[name], next(subjects[name]), rng)
        if (key := json.dumps(row)) in seen:
            continue
        seen.add(key)
        if rng.random() < _SYSTEM_SHARE:
            row["system"] = Filler(rng).fill("{system}")
        yield row


def _compose(family: Table, subject: str, rng: Random) -> Table:
    """A wording that is a list is a chat: a question, its answer, and the next question."""
    wording, filler = rng.choice(family["wordings"]), Filler(rng)
    turns = [wording] if isinstance(wording, str) else wording
    *earlier, prompt = (filler.fill(turn.replace("{}", subject)) for turn in turns)
    return {"prompt": prompt, "history": [earlier]} if earlier else {"prompt": prompt}
