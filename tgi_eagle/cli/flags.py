"""The flags that several commands share. They take TGI's names and variables where it has them."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from tgi_eagle.core.options import MAX_SPECULATE, ModelOptions
from tgi_eagle.core.shipped import DEFAULT_MAX_IMAGE_EDGE, DEFAULT_MODEL_ID, with_default_model
from tgi_eagle.inputs.video_files import MAX_FPS, is_rate

Command = Callable[..., None]
Flags = Mapping[str, Any]  # annotations, by the field of a dataclass that each fills


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise BadParameter(f"{value} is not a finite number.")
    return value


def frame_rate(value: float | None) -> float | None:
    if value is not None and not is_rate(value):
        raise BadParameter(f"{value} is not a number above 0 and at most {MAX_FPS:g}.")
    return value


def tree_size(text: str) -> int | None:
    if text == "auto":
        return None
    if not (text.isdecimal() and int(text) <= MAX_SPECULATE):
        raise BadParameter(f"{text} is neither auto nor a number from 0 to {MAX_SPECULATE}.")
    return int(text)


def numbers(text: str | tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(text, tuple):  # a default
        return text
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise BadParameter("expected numbers with commas between them, such as 2,8,16.")
    return tuple(map(int, text.split(",")))


def flag(panel: str | None, kind: Any, variable: str, meaning: str, **options: Any) -> Any:
    return Annotated[kind, Option(envvar=variable, help=meaning, rich_help_panel=panel, **options)]


TARGET: Flags = {
    "model_id": flag(
        "Model", str, "MODEL_ID", "A Hub id or a folder.", show_default=DEFAULT_MODEL_ID
    ),
    "revision": flag("Model", str | None, "REVISION", "A Hub branch, tag or commit."),
    "dtype": flag(
        "Model",
        str | None,
        "DTYPE",
        "On a GPU, bfloat16 or float16. On a CPU, bfloat16 or float32, multiplied as float32.",
        show_default="bfloat16 on a GPU, int16 on a CPU where that is faster",
    ),
    "quantize": flag(
        "Model",
        str | None,
        "QUANTIZE",
        "int8 (on a CPU), int4 or fp8: smaller, and it changes answers. "
        "A quantised checkpoint needs no flag.",
    ),
    "backend": flag(
        "Model",
        str | None,
        "TGI_EAGLE_BACKEND",
        "cuda, cpu or reference.",
        show_default="the first that works",
    ),
    "max_image_edge": flag(
        "Model",
        int | None,
        "TGI_EAGLE_MAX_IMAGE_EDGE",
        "Scale pictures to at most this many pixels a side.",
        min=1,
        max=8192,
        show_default=f"{DEFAULT_MAX_IMAGE_EDGE} without --model-id, else the checkpoint's",
    ),
    "video_fps": flag(
        "Model",
        float | None,
        "TGI_EAGLE_VIDEO_FPS",
        "Frames to take from each second of a video.",
        callback=frame_rate,
        show_default="the checkpoint's",
    ),
    "video_max_frames": flag(
        "Model",
        int | None,
        "TGI_EAGLE_VIDEO_MAX_FRAMES",
        "The most frames to take from a video.",
        min=1,
        max=2**31 - 1,
        show_default="the checkpoint's",
    ),
}
DRAFT: Flags = {
    "draft": flag(
        "Draft",
        str | None,
        "TGI_EAGLE_DRAFT",
        "The folder or Hub id of a draft, or of a smaller model with the same tokenizer; "
        "self for a 4-bit copy of the model; lookup; or none.",
        show_default="the shipped draft, else self where it pays, else lookup",
    ),
    "draft_override": flag(
        "Draft",
        list[str],
        "TGI_EAGLE_DRAFT_OVERRIDE",
        "NAME=VALUE: how to read it; may repeat.",
        show_default=False,
    ),
}
TREE: Flags = {
    "speculate": flag(
        "Draft",
        Any,
        "SPECULATE",
        "Draft nodes a step, or auto for as many as pay.",
        parser=tree_size,
        metavar="N|auto",
        show_default="auto",
    ),
    "tree": flag("Draft", str | None, "TGI_EAGLE_TREE", "A fixed tree, as JSON paths of ranks."),
}
RANKS: Flags = {
    "num_shard": flag(
        "Model", int, "NUM_SHARD", "GPUs or processes to split it over.", min=1, max=1024
    ),
}
GPU: Flags = {
    "kv_cache_dtype": flag("GPU", str | None, "KV_CACHE_DTYPE", "fp8_e4m3fn or fp8_e5m2."),
    "cuda_graphs": flag(
        "GPU",
        Any,
        "CUDA_GRAPHS",
        "The batch sizes to capture; 0 for none.",
        parser=numbers,
        metavar="N,N,...",
        show_default="up to the largest batch",
    ),
}
SERVING: Flags = {
    "lora_adapters": flag(
        "Model", str | None, "LORA_ADAPTERS", "ID, ID@REVISION or NAME=ID, with commas between."
    ),
    "cuda_memory_fraction": flag(
        "GPU",
        float,
        "CUDA_MEMORY_FRACTION",
        "The share of its memory to use.",
        min=0.01,
        max=1,
        callback=finite,
    ),
    "max_batch_total_tokens": flag(
        "Shard",
        int | None,
        "MAX_BATCH_TOTAL_TOKENS",
        "The size of the cache.",
        min=2,
        max=2**31 - 1,
    ),
    "max_batch_size": flag(
        "Shard", int | None, "MAX_BATCH_SIZE", "Requests in one step.", min=1, max=2**31 - 1
    ),
    # Not from PREFIX_CACHING: TGI's launcher turns that off for vision models, unasked.
    "prefix_caching": flag(
        "Shard", bool, "TGI_EAGLE_PREFIX_CACHING", "Reuse the start of an earlier prompt."
    ),
    "image_cache_mib": flag(
        "Shard", int, "TGI_EAGLE_IMAGE_CACHE_MIB", "For pictures and videos that come again.", min=0
    ),
    "watermark_gamma": flag(
        "Shard",
        float,
        "WATERMARK_GAMMA",
        "The share that is favoured.",
        min=0,
        max=1,
        callback=finite,
    ),
    "watermark_delta": flag(
        "Shard", float, "WATERMARK_DELTA", "What its logits gain.", callback=finite
    ),
    "max_step_seconds": flag(
        "Shard", int, "TGI_EAGLE_MAX_STEP_SECONDS", "Then a step counts as stuck.", min=1, max=10**6
    ),
}


def gathered(
    parameter: str, kind: Any, flags: Flags, finish: Callable[[Any], Any] = lambda value: value
) -> Callable[[Command], Command]:
    """Adds flags to a command, which gets them as one dataclass of this kind, with its defaults."""
    defaults = {field.name: field.default for field in fields(kind)}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**given: Any) -> None:
            given = {name: _with_home(value) for name, value in given.items()}
            chosen = {name: given.pop(name) for name in flags}
            command(**given, **{parameter: finish(kind(**chosen))})

        keyword = inspect.Parameter.KEYWORD_ONLY
        own = inspect.signature(command).parameters.values()
        parameters = [each.replace(kind=keyword) for each in own if each.name != parameter]
        for name, annotation in flags.items():
            parameters.append(
                inspect.Parameter(name, keyword, default=defaults[name], annotation=annotation)
            )
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _with_home(value: Any) -> Any:
    """A shell leaves the tilde of `--out=~/draft` as it is."""
    if isinstance(value, list):
        return list(map(_with_home, value))
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # noqa: PTH111


def model_options(*groups: Flags) -> Callable[[Command], Command]:
    """Gives a command its `options`."""
    flags = {name: annotation for group in groups for name, annotation in group.items()}
    return gathered("options", ModelOptions, flags, with_default_model)
