"""The Triton kernels compile for Ampere, Hopper and Blackwell, with no GPU at hand."""

import json
import os
import subprocess
import sys

import pytest


def test_every_kernel_compiles_without_spills_and_within_shared_memory():
    """Triton's cache is kept, so only a kernel or a compiler that has changed costs time."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compile_kernel"]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    for name in ("attend", "multiply_tiles"):
        variants = [used for used in kernels if used["kernel"] == name]
        assert {used["sm"] for used in variants} == {80, 90, 100}
        assert all(used["tensor_cores"] and used["pipelined"] for used in variants)
    # Weights go from registers to the tensor cores, but for Triton 3.6's groups of 32 on Ampere.
    staged = [used for used in kernels if used["kernel"] == "multiply_tiles" and used["staged"]]
    assert {(used["sm"], used["constants"]["STEP"]) for used in staged} <= {(80, "32")}
