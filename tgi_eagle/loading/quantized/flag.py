"""`--quantize` must name a quantised checkpoint's own format, or else a rounding at load."""

from tgi_eagle.backends.precision import AT_LOAD
from tgi_eagle.core.errors import SetupError
from tgi_eagle.loading.quantized.base import Format


def check_quantize(quantize: str | None, stated: Format | None, model_id: str) -> None:
    # TGI's launcher passes the config's method even if no weight is quantised.
    if not quantize or (stated is not None and quantize == stated.method):
        return
    if stated is None or not stated.has_weights:
        if quantize not in AT_LOAD:
            raise SetupError(
                f"--quantize {quantize} names a format of checkpoints, and {model_id} holds "
                "floats; int8, int4 and fp8 round those as they load"
            )
    elif quantize not in stated.quantize_names:
        raise SetupError(
            f"--quantize {quantize} is not for {model_id}, which is already quantised, "
            f"in the {stated.method} format; leave the flag out"
        )
