"""Compiles the Triton kernels for GPUs that need not be there, and prints what each one takes.

    TRITON_INTERPRET=0 python -m tests.support.compile_kernel [--wide] [--sm 90] [MODULE ...]

Each module of `compile_cases` has a function `usual`, and may have a slower one, `wide`. They call
the kernels' launchers on meta tensors. Triton then specialises and compiles as it would for a real
launch, with the same alignments, warps and stages, and stops short of running.
"""

import argparse
import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.support import compile_cases

ARCHITECTURES = (80, 90, 100)
SHARED_BYTES = 99 << 10  # the least of any GPU since Ampere


class _AbsentGpu:
    """As much of a driver as compiling needs."""

    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_device(self):
        return self._architecture  # Triton keeps each device's kernels apart

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)


def compiled_by(launch, architecture):
    """The distinct kernels that `launch()` would run."""
    kernels, run = {}, JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.runtime.driver.set_active(_AbsentGpu(architecture))
    with mock.patch.object(JITFunction, "run", compile_only):
        launch()
    return list(kernels.values())


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    names, ptx = kernel.src.fn.arg_names, kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "sm": kernel.metadata.target.arch,
        "registers": registers,
        "spilled": stack,  # bytes a thread: ptxas spills to the stack
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "tensor_cores": "mma" in ptx,
        "pipelined": "cp.async.cg" in ptx,  # asynchronous loads of 16 bytes
        "staged": "ttg.local_alloc %" in kernel.asm["ttgir"],  # results go through shared memory
        "constants": {names[path[0]]: str(value) for path, value in kernel.src.constants.items()},
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("modules", nargs="*")
    parser.add_argument("--wide", action="store_true")
    parser.add_argument("--sm", type=int, action="append")
    options = parser.parse_args()
    found = [module.name for module in pkgutil.iter_modules(compile_cases.__path__)]
    failures = 0
    for name in options.modules or found:
        cases = importlib.import_module(f"{compile_cases.__name__}.{name}")
        launch = getattr(cases, "wide", cases.usual) if options.wide else cases.usual
        for architecture in options.sm or ARCHITECTURES:
            kernels = compiled_by(launch, architecture)
            assert kernels, f"{name} launches nothing"
            for used in map(resources, kernels):
                print(json.dumps(used), flush=True)
                if used["spilled"] or used["shared"] > SHARED_BYTES:
                    print("It spills, or takes too much shared memory:", used, file=sys.stderr)
                    failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
