"""The flags of learning from traffic, which only the commands that serve take."""

import os
from pathlib import Path

from typer import BadParameter, CallbackParam, Context

from tgi_eagle.cli.flags import Flags, flag

_LARGEST_BOUND = 10**6


def _folder(text: str | None) -> str | None:
    """No shell expands the `~` of a variable or of `--learn=~/draft`, so that is done here."""
    if text is None:
        return None
    if not text.strip():
        raise BadParameter("it is empty. Name a folder, or leave the flag out.")
    try:
        folder = Path(text).expanduser().absolute()
    except RuntimeError:
        raise BadParameter(f"{text} begins with a home folder that is not known.") from None
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise BadParameter(f"{nearest} is not a folder.")
    return str(folder)


def _bound(context: Context, parameter: CallbackParam, value: float) -> float:
    if not 0 < value <= _LARGEST_BOUND:
        raise BadParameter(f"{value:g} is not a number above 0 and at most {_LARGEST_BOUND:,}.")
    # Its variable may stay set while learning is off: nothing is stored, so the bound holds.
    source = context.get_parameter_source(parameter.name or "")
    if source is not None and source.name == "COMMANDLINE" and context.params["learn"] is None:
        raise BadParameter("it needs --learn.")
    return value


LEARNING: Flags = {
    "learn": flag(
        "Learning",
        str | None,
        "TGI_EAGLE_LEARN",
        "Learn a draft from the traffic, in this folder. "
        "This STORES USERS' PROMPTS AND ANSWERS there.",
        metavar="DIR",
        callback=_folder,
        is_eager=True,  # the bounds look at it
        show_default="off",
    ),
    "learn_max_gib": flag(
        "Learning",
        float,
        "TGI_EAGLE_LEARN_MAX_GIB",
        "The most traffic to keep; the oldest goes first.",
        callback=_bound,
    ),
    "learn_max_days": flag(
        "Learning",
        float,
        "TGI_EAGLE_LEARN_MAX_DAYS",
        "Stored traffic is deleted at this age.",
        callback=_bound,
    ),
}
