"""On a GPU, the synthetic benchmark times graph replays and counts the steps that had none."""

import re
from functools import partial

import pytest

from tests.support.bare_machine import tiny
from tests.support.fake_cuda import fake_cuda
from tests.support.gpu import PLACES, cuda_backend
from tgi_eagle.bench import step_times
from tgi_eagle.bench.random_models import SHAPES, random_draft, random_target
from tgi_eagle.bench.step_times import Workload, time_steps
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.model_runner import PassSeconds
from tgi_eagle.speculate.costs import DraftPass


@pytest.mark.parametrize("place", PLACES)
def test_a_step_gets_the_times_of_its_graphs_or_counts_as_eager(monkeypatch, place):
    backend = cuda_backend(place)
    passes = PassSeconds({1: 0.1, 2: 0.2}, {DraftPass(1, 1): 0.3})
    monkeypatch.setattr("tgi_eagle.engine.device_runner.DeviceRunner.time_passes", lambda _: passes)
    monkeypatch.setattr(step_times, "_UNTIMED_STEPS", 0)
    shape = tiny(SHAPES["8b"])
    target = random_target(shape, backend, ModelOptions())
    workload = Workload(batches=(1, 2), context=4, steps=1)
    one, two = time_steps(target, random_draft(shape, target), 1, workload, graphs=(1,))
    assert (one.verify, one.draft, one.eager_steps) == (0.2, 0.3, 0)
    assert (two.verify, two.draft, two.eager_steps) == (None, None, 1)
    assert 0 < one.host <= one.step


@pytest.mark.interpreted
def test_gpu_check_times_quantised_products_and_fails_on_a_wrong_one(monkeypatch, capsys):
    from tgi_eagle.bench.gpu_check import parts, products

    for name in ("_LAYERS", "_REPLAYS"):
        monkeypatch.setattr(products, name, 1)
    monkeypatch.setattr("tgi_eagle.backends.timing._TIMED_RUNS", 1)
    monkeypatch.setattr("tgi_eagle.backends.cuda.scaled.ScaledProduct.warm_up", lambda _: None)
    small = partial(products.time_products, shapes=[(16, 128)], counts=(1, 320))
    monkeypatch.setattr(products, "time_products", small)
    with fake_cuda():
        assert parts.main("products")
    names = re.findall(r"^(\w.*?)(?: +\d+ +[\d.]+x){2}$", capsys.readouterr().out, re.MULTILINE)
    assert names == ["dense", "int4, 32", "int4, 128, zeros", "int8, row", "fp8, 128"]
    with (
        fake_cuda(lambda name: name != "dequantize_tiles"),
        pytest.raises(ArithmeticError, match=r"320 rows times Int4Weight \[16, 128\] are off"),
    ):
        parts.main("products")
