"""What a GPU's memory goes to, beside the KV cache."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.driving import make_engine
from tests.support.gpu import PLACES, cuda_backend
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine import warm_up
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.loading.target import load_target

KIB = 1 << 10


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("place", PLACES)
def test_a_tied_head_is_a_view_of_the_embeddings(zoo, place, ranks):
    model, backend = zoo.target("gemma3"), cuda_backend(place, torch.float16)
    stack = DecoderStack(LayerLoader(model.spec, model.weights, backend, ProcessGroup(0, ranks)))
    stack.group = ProcessGroup(0, 1)  # so that it gives its own share of the logits
    decoder, tokens = Decoder(stack, model.weights), backend.indices([30, 200])
    hidden = decoder.embed(tokens)
    logits = decoder.logits(hidden)
    assert logits.shape[1] == -(-model.spec.vocab_size // ranks)
    expected = model.decoder.logits(hidden.float().cpu())[:, : logits.shape[1]]
    torch.testing.assert_close(logits.cpu(), expected, atol=0.02, rtol=0)

    stack.head.tied_embeddings[30] = 0
    assert not decoder.embed(tokens)[0].any() and not decoder.logits(hidden)[:, 30].any()


@pytest.fixture
def device(zoo, monkeypatch):
    """A Gemma3 on a device whose figures the test sets, in bytes. Its context is 512."""
    backend, peaks = ReferenceBackend(), []
    target = load_target(ModelOptions(str(zoo.folder("gemma3")), image_cache_mib=0), backend)
    device = SimpleNamespace(free=4096 * KIB, step=0, tower=0)
    logits, probe = target.decoder.logits, warm_up.probe_towers

    def measured_logits(hidden):
        peaks.append(device.step)
        return logits(hidden)

    def measured_probe(target):
        if device.tower > device.free:
            raise torch.OutOfMemoryError
        peaks.append(device.tower)
        probe(target)

    def peak_scratch():
        peak = max(peaks, default=0)
        peaks.clear()
        return peak

    def fill(**limits):
        device.engine = make_engine(target)
        device.engine.limits = replace(device.engine.limits, **limits)
        warm_up.fill_memory(device.engine, replace(device.engine.limits, max_prefill_tokens=16))
        return device.engine.kv_cache.target.entries.nbytes

    monkeypatch.setattr(warm_up, "_GRAPH_BYTES", 0)
    monkeypatch.setattr(warm_up, "probe_towers", measured_probe)
    backend.free_memory, backend.peak_scratch = lambda: device.free, peak_scratch
    target.decoder.logits, device.fill = measured_logits, fill
    return device


def test_a_step_the_tower_and_the_graphs_each_get_their_own_memory(device, caplog):
    whole, page = device.fill(), 16 * device.engine.kv_cache.slot_bytes
    assert whole == pytest.approx(device.free - 256 * KIB, abs=page)  # less a context's gather
    device.step, device.tower = 400 * KIB, 800 * KIB
    assert whole - device.fill() == pytest.approx(1500 * KIB, abs=page)

    device.step = device.tower = 0
    row = 10 * device.engine.target.spec.vocab_size
    for sizes, speculate, rows in ((1, 8), 15, 128), ((128,), 31, 1024):
        taken = whole - device.fill(cuda_graphs=sizes, speculate=speculate)
        assert taken == pytest.approx(rows * row, abs=page)
    assert not caplog.records


@pytest.mark.parametrize("tower", [3000 * KIB, 9000 * KIB])
def test_pictures_that_would_leave_no_cache_only_get_a_warning(device, caplog, tower):
    device.tower = tower
    device.fill()
    assert device.engine.limits.cache_tokens == 512
    assert "--max-image-edge" in caplog.text
    device.step = 3500 * KIB
    with pytest.raises(SetupError, match="too little for a cache"):
        device.fill()


def test_with_windows_a_request_may_be_longer_than_the_cache(device):
    device.free = (256 + 416) * KIB
    device.fill()
    assert (device.engine.limits.cache_tokens, device.engine.limits.max_total_tokens) == (416, 512)
