"""Quantised checkpoints. A format is a module here, and an entry in `recognition.FORMATS`."""

from tgi_eagle.loading.quantized.base import Format
from tgi_eagle.loading.quantized.flag import check_quantize
from tgi_eagle.loading.quantized.modules import with_quantized_modules
from tgi_eagle.loading.quantized.recognition import FORMATS, read_format

__all__ = ["FORMATS", "Format", "check_quantize", "read_format", "with_quantized_modules"]
