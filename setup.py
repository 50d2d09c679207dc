"""The parts of the build that pyproject.toml cannot state: the CPU kernels and `models/`."""

import platform
from pathlib import Path

from setuptools import Extension, find_packages, setup

KERNELS = Path("tgi_eagle/backends/cpu/kernels")
# Without contraction, every fused multiply-add is one that the source asks for. That keeps the
# result of a row independent of the tile that computed it.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
# A tile's speed otherwise varies by a few percent with where its inner loop happens to start.
FLAGS += ["-falign-loops=64"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    AVX2 = ["-mavx2", "-mfma"]
    AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    INSTRUCTION_SETS |= {
        "avx2": AVX2,
        "avx_vnni": [*AVX2, "-mavxvnni"],
        "avx512": AVX512,
        "avx512_vnni": [*AVX512, "-mavx512vnni"],
        "amx": [*AVX512, "-mavx512vnni", "-mamx-tile", "-mamx-int8"],
    }

setup(
    packages=[*find_packages(include=["tgi_eagle*", "router_adapter*"]), "tgi_eagle.models"],
    package_dir={"tgi_eagle.models": "models"},
    include_package_data=False,
    package_data={
        "router_adapter": ["py.typed"],
        "router_adapter.routes.playground": ["*.html", "*.css", "*.js", "*.jpg"],
        "tgi_eagle": ["py.typed"],
        "tgi_eagle.train.starter": ["data/*.toml", "data/*/*.toml"],
        "tgi_eagle.wire": ["*.pyi"],
        "tgi_eagle.models": ["*/README.md", "*/draft/*", "*/held-out/*"],
    },
    ext_modules=[
        Extension(
            f"tgi_eagle.backends.cpu._kernels_{name}",
            sources=[str(KERNELS / "api.cpp")],
            depends=sorted(str(header) for header in KERNELS.glob("*.h")),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # an old compiler builds fewer; with none, the reference backend serves
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)
