"""A GPU that we cannot use, whether or not PyTorch sees it."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tgi_eagle import backends
from tgi_eagle.backends import create_backend, device_kind, nvidia_driver
from tgi_eagle.core.errors import SetupError


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sets up a machine on which PyTorch finds no GPU, whatever GPU this one has."""

    def set_up(driver=12040, status=0, devices=("nvidia0",), build="13.2", visible=None):
        def get_version(pointer):
            pointer._obj.value = driver

        def load(name):
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(cuDriverGetVersion=get_version, cuInit=lambda flags: status)

        for name in ("nvidiactl", *devices):
            (tmp_path / name).touch()
        (tmp_path / "version").write_text(
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024\n"
        )
        monkeypatch.setattr(nvidia_driver, "_DEVICE_FOLDER", tmp_path)
        monkeypatch.setattr(nvidia_driver, "_VERSION_FILE", tmp_path / "version")
        monkeypatch.setattr(nvidia_driver, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.setattr(backends, "device_kind", device_kind)
    backends._gpu_fault.cache_clear()
    yield set_up
    backends._gpu_fault.cache_clear()


@pytest.fixture(params=["needs Ampere or newer, not Tesla T4", "triton", "device is busy"])
def cause(request, monkeypatch, host):
    def set_device(index):
        if request.param == "device is busy":
            raise RuntimeError("The device is busy")

    host(driver=13020)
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
    return request.param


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


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({}, r"driver 550.54.15 .* up to 12.4, .* CUDA 13.2; .* 580 or newer, .* for CUDA 12"),
        ({"devices": (), "visible": "1"}, "580 or newer"),  # as under WSL
        ({"build": "14.0"}, "update the driver to a newer one"),
        ({"driver": None}, "libcuda.so.1 is missing.*--gpus all"),
        ({"driver": 0, "status": 803}, "CUDA error 803"),
    ],
    ids=str,
)
def test_a_gpu_is_not_passed_over_for_its_driver(host, machine, reason, caplog):
    host(**machine)
    for name in (None, "cuda"):
        with pytest.raises(SetupError, match=f"{reason}.*--backend cpu"):
            create_backend(name)
    assert create_backend("cpu").name == "cpu"
    assert not caplog.messages


def test_an_old_driver_is_refused_where_pytorch_counts_gpus_by_nvml(host, monkeypatch):
    def set_device(index):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    host()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    with pytest.raises(SetupError, match="580 or newer"):
        create_backend()


@pytest.mark.parametrize(
    ("machine", "warning"),
    [
        ({"visible": ""}, None),
        ({"visible": "-1"}, None),
        ({"devices": (), "driver": None}, None),  # a container without the GPU
        ({"devices": (), "status": 100}, None),
        ({"devices": (), "status": 34}, None),  # the toolkit's stub of the library
        ({"devices": (), "build": None}, None),
        ({"build": None}, "this PyTorch is built without CUDA"),
        ({"status": 100, "visible": "7"}, "PyTorch finds no NVIDIA GPU"),
    ],
    ids=str,
)
def test_the_cpu_serves_where_no_gpu_is_meant_for_us(host, machine, warning, caplog):
    host(**machine)
    assert create_backend().name == "cpu"
    assert [text.rpartition(": ")[2] for text in caplog.messages] == ([warning] if warning else [])
