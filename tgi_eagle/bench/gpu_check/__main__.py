"""The command. Like the runner, it imports only the standard library, so it always reports."""

import argparse
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tgi_eagle.bench.gpu_check.report import CHECKOUT, Report
from tgi_eagle.bench.gpu_check.runner import Part, run_parts

_SHAPES = ("8b", "qwen2.5-vl-7b", "gemma3-4b")
_HAS_GPU_TESTS = re.compile(r"mark\.gpu|\bPLACES\b")
_FILLS_MEMORY = re.compile(r"fills?_memory")
_NO_TESTS_COLLECTED = 5  # pytest's exit status


def gpu_test_files() -> list[Path]:
    """Only these are collected, since others import the router's dependencies."""
    paths = sorted(CHECKOUT.glob("tests/test_*.py"))
    return [path for path in paths if _HAS_GPU_TESTS.search(path.read_text(encoding="utf-8"))]


def pytest_arguments(scratch: Path) -> list[str]:
    return [
        *("-m", "gpu", "-q", "-rfEs", "--tb=short", f"--basetemp={scratch}"),
        *("-p", "no:cacheprovider", "-p", "tests.support.without_kernels"),
        *("-W", "ignore::pytest.PytestAssertRewriteWarning"),  # the plugin precedes conftest.py
    ]


def all_parts(scratch: Path) -> list[Part]:
    """A fault in a kernel ruins its process's CUDA context, so each test file has its own."""
    child = (sys.executable, "-m", "tgi_eagle.bench.gpu_check.parts")
    tests = [
        Part(
            path.stem,
            (sys.executable, "-m", "pytest", str(path), *pytest_arguments(scratch / path.stem)),
            # As pytest-xdist's workers do, they share the tiny models in the folder above.
            variables={"PYTEST_XDIST_WORKER": path.stem, "OMP_NUM_THREADS": "1"},
            good_statuses=(0, _NO_TESTS_COLLECTED),
            shares_gpu=not _FILLS_MEMORY.search(path.read_text(encoding="utf-8")),
        )
        for path in gpu_test_files()
    ]
    return [
        Part("versions", (*child, "versions")),
        Part("gpu", (*child, "gpu"), is_needed=True),
        *(Part(shape, (*child, shape)) for shape in _SHAPES[:1]),  # some figures, whatever follows
        Part("products", (*child, "products")),
        *sorted(tests, key=lambda part: not part.shares_gpu),
        *(Part(shape, (*child, shape)) for shape in _SHAPES[1:]),
    ]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gpu-check", description="Tests and times the GPU path.")
    parser.add_argument("only", nargs="*", metavar="PART", help="run only these parts")
    parser.add_argument(
        "--report", type=lambda text: Path(text).expanduser(), default=Path("build/gpu-check.txt")
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all parts")
    given = parser.parse_args(arguments)
    given.only = [name for names in given.only for name in names.split(",")]
    if not given.minutes > 0:
        parser.error("--minutes must be above 0")
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        parts = all_parts(Path(scratch))
        names = [part.name for part in parts]
        if unknown := [name for name in given.only if name not in names]:
            parser.error(f"there is no part {unknown[0]}; choose from {', '.join(names)}")
        if given.only:
            parts = [part for part in parts if part.name in ("versions", "gpu", *given.only)]
        try:
            report = Report(given.report, [part.name for part in parts])
        except OSError as error:
            parser.error(f"the report cannot be written: {error}")
        for result in run_parts(parts, 60 * given.minutes):
            report.add(result)
            print(result.summary, flush=True)
            if result.failure and (lines := result.output.strip().splitlines()):
                print(f"    {lines[-1]}", flush=True)
    print(f"{report.verdict} The report is {given.report}")
    return 0 if report.has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
