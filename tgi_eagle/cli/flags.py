"""The flags that several commands share. They take TGI's names and variables where it has them."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from tgi_eagle.core.options import DEFAULT_SPECULATE, MAX_SPECULATE, ModelOptions
from tgi_eagle.core.shipped import DEFAULT_MAX_IMAGE_EDGE, DEFAULT_MODEL_ID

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
