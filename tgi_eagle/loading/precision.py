"""The precision of a target, from the options and from how its checkpoint is quantised."""

import logging
import math
from dataclasses import replace

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.precision import AT_LOAD, Precision, choose_precision
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.layers.vocabulary import head_name
from tgi_eagle.loading.quantized import FORMATS
from tgi_eagle.loading.stored import StoredModel

logger = logging.getLogger(__name__)


def check_precision_options(options: ModelOptions, backend: Backend) -> None:
    """Refuses what no checkpoint would make right."""
    is_format = options.quantize in FORMATS
    choose_precision(replace(options, quantize=None) if is_format else options, backend)


def target_precision(model: StoredModel, options: ModelOptions, backend: Backend) -> Precision:
    if model.quantization is None:
        if options.quantize in FORMATS and options.quantize not in AT_LOAD:  # as its config has it
            options = replace(options, quantize=None)
        return choose_precision(options, backend)
    usual = choose_precision(replace(options, quantize=None), backend)  # for its float modules
    matrices, method = model.weights.quantized, model.quantization.method
    kinds = "+".join(sorted({matrix.kind.name for matrix in matrices.values()}))
    return usual._replace(
        name=method if kinds == method else f"{method}-{kinds}",
        weight_bytes=_mean_bytes(model, usual.weight_bytes),
    )


def log_precision(model: StoredModel, precision: Precision, backend: Backend) -> None:
    logger.info("Products are in %s, on %s", precision.name, backend)
    if precision.quantize:
        logger.warning(
            "--quantize %s changes answers; `tgi-eagle verify` measures by how much",
            precision.quantize,
        )
    if (quantization := model.quantization) is not None:
        logger.info(
            "The checkpoint has %d matrices in the %s format; the others are multiplied in %s",
            len(model.weights.quantized),
            quantization.method,
            precision.arithmetic,
        )
        if quantization.rounds_activations:
            logger.info(
                "Its scheme would round activations too. Here they keep the precision that they "
                "have with float weights, so answers can differ a little from other servers'"
            )


def _mean_bytes(model: StoredModel, float_bytes: float) -> float:
    """Of a weight in the decoder's layers and head."""
    weights, count, total = model.weights, 0, 0.0
    for name, (shape, _) in weights.stored.items():
        if name.startswith("model.layers.") or name == head_name(model.spec, weights):
            matrix = weights.quantized.get(name.removesuffix(".weight"))
            count += math.prod(shape)
            total += math.prod(shape) * (matrix.weight_bytes if matrix else float_bytes)
    return total / count if count else float_bytes
