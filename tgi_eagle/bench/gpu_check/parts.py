"""The parts that are not tests. Each prints its findings, and its exit status is its verdict."""

import platform
import shutil
import subprocess
import sys
import traceback
from importlib import metadata
from typing import TYPE_CHECKING

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions

if TYPE_CHECKING:
    from tgi_eagle.bench.synthetic import SyntheticBench

_NEEDED = (
    *("torch", "triton", "transformers", "tokenizers", "safetensors", "huggingface_hub"),
    *("numpy", "pillow", "jinja2", "psutil", "pydantic", "pytest"),
)
_OPTIONAL = ("flash_attn",)
_CARD_FIELDS = "name,driver_version,memory.total,memory.used,power.limit,mig.mode.current"


def show_versions() -> bool:
    commit = _output("git", "describe", "--always", "--dirty", "--exclude=*")
    print(f"tgi-eagle at {commit or 'an unknown commit'}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    missing = []
    for name in (*_NEEDED, *_OPTIONAL):
        try:
            print(name, metadata.version(name))
        except metadata.PackageNotFoundError:
            print(name, "is not installed")
            missing += [name] if name in _NEEDED else []
    if missing:
        print(f"Some parts need more: pip install {' '.join(missing)}, or name another PYTHON")
    return not missing


def show_gpu() -> bool:
    import torch

    from tgi_eagle.backends import device_kind

    cards = _output("nvidia-smi", f"--query-gpu={_CARD_FIELDS}", "--format=csv")
    print(cards or "nvidia-smi finds no GPU")
    print(f"PyTorch is built for CUDA {torch.version.cuda}")
    try:
        device_kind("cuda")
    except SetupError as error:
        print(f"There is no GPU to check. A server would say: {error}")
        return False
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    print(f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors")
    if shutil.which("nvidia-smi") is None:
        print("The tests look for nvidia-smi, and would all be skipped; put it on PATH")
        return False
    return True


def time_shape(name: str) -> bool:
    from tgi_eagle.backends import create_backend
    from tgi_eagle.bench.random_models import SHAPES
    from tgi_eagle.bench.step_times import Workload
    from tgi_eagle.bench.synthetic import SyntheticBench

    options = ModelOptions(name)
    backend = create_backend("cuda", options)
    workload = Workload(block_nodes=(15,) if name == "8b" else ())  # one shape, to save time
    return run_sections(SyntheticBench(SHAPES[name], backend, options, workload))


def show_products() -> bool:
    from tgi_eagle.backends.cuda import open_gpu
    from tgi_eagle.bench.gpu_check.products import time_products

    for line in time_products(open_gpu(ModelOptions())):
        print(line)
    return True


def run_sections(bench: "SyntheticBench") -> bool:
    """One that fails does not cost the figures of the others."""
    has_passed = True
    for section in bench.step_sections() + bench.prefill_sections():
        try:
            for line in section():
                print(line)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            has_passed = False
    return has_passed


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def main(name: str) -> bool:
    named = {"versions": show_versions, "gpu": show_gpu, "products": show_products}
    return named[name]() if name in named else time_shape(name)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1]) else 1)
