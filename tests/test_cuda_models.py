"""Quantised models, DeepStack and videos through the whole engine on the cuda backend."""

import pytest

pytest.importorskip("triton")

from tests.support.checkpoints import chat_parts, picture
from tests.support.driving import (
    answer,
    make_engine,
    make_request,
    random_draft,
    token_ids,
)
from tests.support.fake_cuda import fake_cuda
from tests.support.gpu import PLACES, cuda_backend, cuda_target
from tests.support.quantized import FIXTURES, save_compressed, scheme
from tests.test_cuda_devices import TREE_KERNELS, gpu_target, serve
from tests.test_cuda_towers import encoded, error, watch_passes
from tgi_eagle.backends.cuda import open_gpu
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine import encoder_batches
from tgi_eagle.engine.builder import build_engine
from tgi_eagle.inputs.video import Video, VideoSampling
from tgi_eagle.loading.target import load_target


def frames(count):
    """A list of frames needs no decoder, which a GPU's machine may lack."""
    return Video(tuple(picture(seed, (64, 64)) for seed in range(count)), VideoSampling(2.0))


def assert_serves_as_the_reference(place, target, reference, parts, has_draft):
    """A prompt, and a step in a graph. After a near-tie, a GPU's answer may go another way."""
    drafter = create_drafter(random_draft(target), target) if has_draft else None
    engine = make_engine(target, drafter, 1, cuda_graphs=(1,))
    (ours,) = serve(engine, make_request(target, parts, 2, top_n_tokens=5))
    assert engine.statistics.decoding_steps and not engine.statistics.eager_steps
    theirs = answer(make_engine(reference), make_request(reference, parts, 2))
    assert place == "gpu" or token_ids(ours) == token_ids(theirs)
    for token, their_token, logits in zip(ours.answer, theirs.answer, theirs.logits, strict=True):
        expected = logits.log_softmax(0)[[each.id for each in token.top]].tolist()
        assert len(expected) == 5
        tolerance = 1e-4 if place == "cpu" else 0.06
        assert [each.logprob for each in token.top] == pytest.approx(expected, abs=tolerance)
        if token.id != their_token.id:
            break


@pytest.fixture(autouse=True)
def _one_graph(monkeypatch):
    monkeypatch.setattr("tgi_eagle.speculate.tuning.DEVICE_TREE_SIZES", ())
    monkeypatch.setattr("tgi_eagle.engine.device_verifier.default_graph_sizes", lambda n: (n,))


@pytest.mark.parametrize("quantize", ["int4", "fp8"])
@pytest.mark.parametrize("place", PLACES)
def test_a_quantised_model_gives_the_references_logprobs(zoo, place, quantize, monkeypatch):
    monkeypatch.setattr("tgi_eagle.backends.cuda.scaled.MAX_FUSED_ROWS", 8)  # fewer than a prompt
    target = cuda_target(zoo, "llama", place, quantize=quantize)
    options = ModelOptions(str(zoo.folder("llama")), quantize=quantize)
    reference = load_target(options, ReferenceBackend())
    assert_serves_as_the_reference(place, target, reference, ["a"], quantize == "fp8")


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize("place", PLACES)
def test_a_clip_and_a_picture_give_the_references_logprobs(zoo, place, family, monkeypatch):
    monkeypatch.setattr(encoder_batches, "MAX_TILES", 2)
    target = cuda_target(zoo, family, place)
    passes = watch_passes(target)
    reference, parts = zoo.target(family, "reference"), [frames(6), picture(0, (64, 96))]
    assert_serves_as_the_reference(place, target, reference, parts, family == "qwen3_vl")
    assert len(passes) == 2  # the clip's last tile goes with the picture


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("family", "quantize"),
    [("gemma3", "int4"), ("qwen2_vl", None), ("qwen3_vl", "fp8"), ("smolvlm", None)],
)
def test_a_server_starts_and_serves_on_the_fake_gpu(zoo, family, quantize, monkeypatch):
    """Gemma3's head is tied, and serves as the embeddings."""
    monkeypatch.setattr("tgi_eagle.engine.builder.GPU_PREFILL_TOKENS", 96)
    monkeypatch.setattr("tgi_eagle.engine.warm_up._GRAPH_BYTES", 1 << 20)
    monkeypatch.setattr(encoder_batches, "MAX_TILES", 2)
    parts = [*chat_parts(1), *[frames(6)] * (family != "gemma3")]
    with fake_cuda(TREE_KERNELS.__contains__) as gpu:
        target = gpu_target(zoo, family, quantize=quantize, image_cache_mib=2)
        options = ModelOptions(fills_memory=True, cuda_graphs=(2,), speculate=2)
        engine = build_engine(options, target, random_draft(target))
        assert gpu.allocated > gpu.total_bytes / 2
        gpu.calls.clear()
        serve(engine, make_request(target, ["a"], 8), make_request(target, parts, 8))
    assert [call for call in gpu.calls if call.kind == "pageable"] == []
    assert (("launch", "look_up") in gpu.calls) == (family == "gemma3")
    assert (("launch", "multiply") in gpu.calls) == bool(quantize)
    assert engine.statistics.decoding_steps and not engine.statistics.eager_steps


@pytest.mark.parametrize("name", ["awq", "gptq-scattered"])
@pytest.mark.parametrize("place", PLACES)
def test_a_quantised_checkpoint_gives_the_references_logprobs(place, name):
    options = ModelOptions(str(FIXTURES / name))
    target, reference = (load_target(options, b) for b in (cuda_backend(place), ReferenceBackend()))
    assert_serves_as_the_reference(place, target, reference, ["a"], has_draft=False)


@pytest.mark.interpreted
def test_a_quantised_tower_is_padded_and_runs_on_the_side_stream(zoo, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr("tgi_eagle.towers.loader._GPU_ALIGNMENT", 32)  # its MLP has 24
    schemes = [scheme(r"re:.*visual.*\.(qkv|\w+_proj)$", num_bits=8, strategy="channel")]
    folder = save_compressed(zoo.folder("qwen2_5_vl"), tmp_path / "model", "qwen2_5_vl", schemes)
    options, pictures = ModelOptions(str(folder), dtype="float16"), [picture(0, (56, 56))]
    (expected,) = encoded(load_target(ModelOptions(str(folder)), ReferenceBackend()), pictures)
    with fake_cuda() as gpu:
        target = load_target(options, open_gpu(options))
        gpu.calls.clear()
        (features,) = encoded(target, pictures)
        assert error(features, expected) < 5e-3
    assert gpu.calls.count(("launch", "multiply")) == 2 * 3
