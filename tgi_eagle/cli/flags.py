"""The flags that several commands share. They take TGI's names and variables where it has them."""

import math
from dataclasses import replace
from typing import Annotated

from typer import BadParameter, Option

from tgi_eagle.core.options import DEFAULT_SPECULATE, MAX_SPECULATE, ModelOptions
from tgi_eagle.core.shipped import DEFAULT_MAX_IMAGE_EDGE, DEFAULT_MODEL_ID


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise BadParameter(f"{value} is not a finite number.")
    return value


ModelId = Annotated[
    str | None,
    Option(envvar="MODEL_ID", help="A Hub id or a folder.", show_default=DEFAULT_MODEL_ID),
]
Revision = Annotated[str | None, Option(envvar="REVISION", help="A Hub branch, tag or commit.")]
Dtype = Annotated[
    str | None,
    Option(
        envvar="DTYPE",
        help="bfloat16 or float32: how the decoder's weights are held. Sums are always float32.",
        show_default="the checkpoint's",
    ),
]
Backend = Annotated[
    str | None,
    Option(envvar="TGI_EAGLE_BACKEND", help="cpu or reference.", show_default="cpu, if compiled"),
]
MaxImageEdge = Annotated[
    int | None,
    Option(
        envvar="TGI_EAGLE_MAX_IMAGE_EDGE",
        min=1,
        max=8192,
        help="Scale pictures to at most this many pixels a side.",
        show_default=f"{DEFAULT_MAX_IMAGE_EDGE} without --model-id, else the checkpoint's",
    ),
]
Draft = Annotated[
    str | None,
    Option(
        envvar="TGI_EAGLE_DRAFT",
        help="A draft's folder or Hub id, or none.",
        show_default="the shipped draft, if the model has one",
    ),
]
Speculate = Annotated[
    int | None,
    Option(
        envvar="SPECULATE",
        min=0,
        max=MAX_SPECULATE,
        help="Draft nodes a step.",
        show_default=f"{DEFAULT_SPECULATE} with a draft",
    ),
]
MaxBatchTotalTokens = Annotated[
    int | None,
    Option(envvar="MAX_BATCH_TOTAL_TOKENS", min=2, max=2**31 - 1, help="The size of the cache."),
]
MaxBatchSize = Annotated[
    int | None, Option(envvar="MAX_BATCH_SIZE", min=1, max=2**31 - 1, help="Requests in one step.")
]
# Not from PREFIX_CACHING: TGI's launcher turns that off for vision models, unasked.
PrefixCaching = Annotated[
    bool, Option(envvar="TGI_EAGLE_PREFIX_CACHING", help="Reuse the start of an earlier prompt.")
]
ImageCacheMib = Annotated[
    int, Option(envvar="TGI_EAGLE_IMAGE_CACHE_MIB", min=0, help="For pictures that come again.")
]
WatermarkGamma = Annotated[
    float,
    Option(
        envvar="WATERMARK_GAMMA", min=0, max=1, callback=_finite, help="The share that is favoured."
    ),
]
WatermarkDelta = Annotated[
    float, Option(envvar="WATERMARK_DELTA", callback=_finite, help="What its logits gain.")
]
MaxStepSeconds = Annotated[
    int,
    Option(
        envvar="TGI_EAGLE_MAX_STEP_SECONDS", min=1, max=10**6, help="Then a step counts as stuck."
    ),
]


def model_options(
    model_id: str | None,
    revision: str | None,
    dtype: str | None,
    backend: str | None,
    max_image_edge: int | None,
    draft: str | None = None,
    speculate: int | None = None,
) -> ModelOptions:
    options = ModelOptions(
        model_id or DEFAULT_MODEL_ID, revision, dtype, backend, max_image_edge, draft, speculate
    )
    if model_id is None and max_image_edge is None:
        return replace(options, max_image_edge=DEFAULT_MAX_IMAGE_EDGE)
    return options
