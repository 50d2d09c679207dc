"""A GPU that PyTorch sees and that we cannot use."""

import sys

import pytest
import torch

from tgi_eagle import backends
from tgi_eagle.backends import create_backend, device_kind
from tgi_eagle.core.errors import SetupError


@pytest.fixture(params=["needs Ampere or newer, not Tesla T4", "triton", "driver is too old"])
def cause(request, monkeypatch):
    def set_device(index):
        if request.param == "driver is too old":
            raise RuntimeError("The NVIDIA driver is too old")

    monkeypatch.setattr(backends, "device_kind", device_kind)  # whatever GPU this machine has
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    capability = (7, 5) if "T4" in request.param else (9, 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    if request.param == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        pytest.importorskip("triton")
    backends._gpu_fault.cache_clear()
    yield request.param
    backends._gpu_fault.cache_clear()


def test_by_default_the_cpu_serves_and_says_why(cause, caplog):
    assert (device_kind(None), create_backend().name) == ("cpu", "cpu")
    (warning,) = caplog.messages
    assert cause in warning


def test_asking_for_cuda_fails_with_the_cause_and_a_way_out(cause):
    for choose in (device_kind, create_backend):
        with pytest.raises(SetupError, match=f"{cause}.*--backend cpu"):
            choose("cuda")


def test_asking_for_the_cpu_leaves_the_gpu_alone(cause, caplog):
    assert create_backend("cpu").name == "cpu"
    assert not caplog.messages
