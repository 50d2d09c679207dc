"""Training multiplies in bfloat16 where the processor does, and is not stalled where it doesn't."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.test_cuda_training import Products
from tests.test_training import QUICK, SHORT, a_run, interrupting, prompts
from tgi_eagle.train import loop
from tgi_eagle.train.mixed_precision import mixed_precision_pays


def pretend(monkeypatch, *features):
    found = dict.fromkeys(("avx512_bf16", "amx_bf16"), False) | dict.fromkeys(features, True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)


@pytest.mark.parametrize(
    ("features", "pays"),
    [
        (["avx2"], False),
        (["avx512_f", "avx512_bw", "avx512_vnni"], False),
        (["avx512_f", "avx512_bf16"], True),
        (["amx_tile", "amx_bf16"], True),
        (["neon", "fp16_arith"], False),
        (["neon", "bf16"], True),
    ],
)
def test_it_pays_only_with_instructions_for_it(monkeypatch, features, pays):
    pretend(monkeypatch, *features)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert mixed_precision_pays(torch.device("cpu")) == pays


@pytest.mark.gpu
def test_it_pays_on_a_gpu_from_ampere_on():
    assert mixed_precision_pays(torch.device("cuda")) == (torch.cuda.get_device_capability()[0] > 7)


def test_asked_for_in_vain_it_warns_and_rounds_alike_without_emulated_products(
    zoo, tmp_path, monkeypatch, caplog
):
    target, data = zoo.target("llama"), prompts(tmp_path, count=8)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    losses = {}
    for name, features, asked in (
        ("native", ["avx512_bf16"], None),
        ("plain", [], None),
        ("widened", [], True),
    ):
        assert "only slows learning" not in caplog.text
        pretend(monkeypatch, *features)
        run = a_run(target, tmp_path / name, replace(QUICK, mixed_precision=asked, epochs=1))
        with Products() as products:
            losses[name] = run.from_data(data, SHORT).loss
        assert (torch.bfloat16 in products.dtypes) == (name == "native")
    assert "only slows learning" in caplog.text
    assert losses["plain"] != losses["widened"] == pytest.approx(losses["native"], rel=2e-3)


def test_a_checkpoint_resumes_on_another_processor(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    target, data, seen = zoo.target("llama"), prompts(tmp_path, count=12), []
    settings = replace(QUICK, mixed_precision=None)
    pretend(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        a_run(target, tmp_path, settings, progress=interrupting("Learning")).from_data(data, SHORT)
    pretend(monkeypatch, "avx512_bf16")
    a_run(target, tmp_path, settings, progress=lambda *report: seen.append(report)).from_data(
        data, SHORT
    )
    assert all(phase == "Learning" and done > 0.5 for phase, done, _ in seen[1:])
    assert load_file(tmp_path / "model.safetensors")
