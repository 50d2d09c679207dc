"""Qwen3-VL adds more of an image after its first layers. Every path of an image must bring that."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import chat_parts, picture
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    random_draft,
    token_ids,
)
from tests.support.gpu import PLACES, HostReads, cuda_target
from tests.support.thread_ranks import thread_ranks
from tests.support.zoo import openai_messages
from tests.test_shims import CLOSE, assert_matches_transformers
from tests.test_training import SHORT, captured, dataset
from tgi_eagle.backends import create_backend
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import open_target
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.layers.tensor_parallel import worker_loop
from tgi_eagle.loading.target import load_stack

FAMILY = "qwen3_vl"


def their_features(oracle, image):
    inputs = oracle.inputs([image])
    with torch.no_grad():
        output = oracle.model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    return torch.cat([output.pooler_output, *getattr(output, "deepstack_features", [])], dim=1)


def assert_features_match(target, oracle, tolerance):
    # Two are alike, and share the stretching of the position table.
    pictures = [picture(0, (170, 60)), picture(1, (170, 60)), picture(2, (200, 260)), picture(3)]
    prompt = make_request(target, pictures).prompt
    with HostReads() as reads:
        encode_images(target, prompt)
    assert not (target.backend.is_async and reads.calls)
    for image, placed in zip(pictures, prompt.images, strict=True):
        expected = their_features(oracle, image)
        assert (placed.image.features.float().cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("precision", "error"), [("int16", 3e-4), ("int8", 0.04)])
@pytest.mark.parametrize("family", ["qwen2_vl", FAMILY])
def test_integer_towers_match_transformers(zoo, family, precision, error):
    assert_features_match(zoo.target(family, precision=precision), zoo.oracle(family), error)


@pytest.mark.parametrize("family", ["qwen2_vl", FAMILY])
@pytest.mark.parametrize("place", PLACES)
def test_a_batch_on_the_cuda_backend_has_the_features_of_transformers(zoo, place, family):
    target = cuda_target(zoo, family, place)
    assert_features_match(target, zoo.oracle(family), 5e-6 if place == "cpu" else 5e-3)


@pytest.mark.parametrize("budget", [1, 7])
def test_chunks_that_end_inside_an_image_match_transformers(zoo, budget):
    target, oracle = zoo.target(FAMILY), zoo.oracle(FAMILY)
    assert_matches_transformers(target, oracle, chat_parts(2), max_prefill_tokens=budget)


def test_only_steps_with_images_are_wider_and_their_text_keeps_its_bits(zoo, monkeypatch):
    target, widths, run = zoo.target(FAMILY), [], DecoderStack.run
    text, pictured = (make_request(target, chat_parts(images), 12) for images in (0, 2))
    alone = answer(make_engine(target), text)

    def watched(stack, embeddings, step, *rest):
        widths.append((embeddings.shape[1] // target.spec.hidden_size, len(step.page_table)))
        return run(stack, embeddings, step, *rest)

    monkeypatch.setattr(DecoderStack, "run", watched)
    encode_images(target, pictured.prompt)
    engine = make_engine(target)
    running = [add(engine, text)]
    engine.step()
    running.append(add(engine, pictured))
    finish(engine, *running)
    assert_same_answer(running[0], alone)
    assert [each for each in widths if each[0] > 1] == [(3, 2)]


def test_the_prefix_and_feature_caches_change_no_bit(zoo):
    target = zoo.target(FAMILY)
    for padding in (0, 3):  # a page ends inside the image
        engine, shared = make_engine(target), ["x" * padding, picture(40, (170, 60))]
        answer(engine, make_request(target, [*shared, "first"], 1))
        calls, request = engine.statistics.tower_calls, make_request(target, [*shared, "other"], 4)
        warm = answer(engine, request)
        assert engine.statistics.reused_prompt_tokens in request.prompt.images[0].positions
        assert engine.statistics.tower_calls == calls
        target.input_processor.image_cache.clear()
        cold = answer(make_engine(target), make_request(target, [*shared, "other"], 4))
        assert_same_answer(warm, cold)


def test_two_ranks_with_an_adapter_and_a_draft_match_peft(zoo, tmp_path):
    from tests.support.adapters import save_adapter  # a GPU machine may lack peft

    oracles = [zoo.oracle(FAMILY), save_adapter(zoo.oracle(FAMILY), tmp_path, seed=1)]
    options = ModelOptions(str(zoo.folder(FAMILY)), lora_adapters=f"a={tmp_path}", dtype="float32")
    leader, worker = thread_ranks(2)
    leader.broadcast = leader.all_gather
    worker.broadcast = lambda buffer: buffer.copy_(worker.all_gather(buffer)[0])
    _, stack, _ = load_stack(options, create_backend("cpu", options), worker)
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(worker_loop, stack)
        target, parts = open_target(options, leader), chat_parts(2)
        drafter = create_drafter(random_draft(target), target)
        engine = make_engine(target, drafter, 3, max_prefill_tokens=20)
        running = [add(engine, make_request(target, parts, 8, adapter=n)) for n in (0, 1)]
        finish(engine, *running)
        target.decoder.shutdown()
        working.result()
    for sequence, oracle in zip(running, oracles, strict=True):
        expected = oracle.run(parts, token_ids(sequence)[:-1]).logits[-8:]
        torch.testing.assert_close(torch.stack(sequence.logits), expected, **CLOSE)
    assert token_ids(running[0]) != token_ids(running[1])


def test_captured_states_and_those_of_online_training_match_transformers(zoo, tmp_path):
    target, parts, layers = zoo.target(FAMILY), chat_parts(2), (1, 2)
    settings = replace(SHORT, max_new_tokens=8, aux_boundaries=layers)
    data = dataset(tmp_path, [openai_messages(parts)])
    features = captured(target, data, tmp_path / "features", settings)[0]
    expected = zoo.oracle(FAMILY).run(parts, features.tokens[features.answer_positions].tolist())
    aux = torch.cat([expected.residuals[layer] for layer in layers], dim=1)
    ((_, online),) = hidden_states(target, [features.as_prompt(target)], layers)
    for ours in (features.aux.float(), online):  # both have been through bfloat16
        assert ((ours - aux).norm(dim=1) < 0.01 * aux.norm(dim=1)).all()


def test_verify_passes(zoo, tmp_path):
    from tests.test_verify import verify  # a GPU machine may lack typer

    result = verify(zoo, tmp_path, FAMILY, rows=3)
    assert result.exit_code == 0
    assert "3 identical, 0 rounding tie, 0 wrong" in result.stdout


@pytest.mark.interpreted
def test_on_a_fake_gpu_it_decodes_in_graphs_what_transformers_says(zoo):
    from tests.support.fake_cuda import fake_cuda
    from tests.test_cuda_devices import gpu_target, serve

    with fake_cuda() as gpu:
        target = gpu_target(zoo, FAMILY, dtype="float16")
        engine = make_engine(target, cuda_graphs=(1,))
        gpu.calls.clear()
        (sequence,) = serve(engine, make_request(target, chat_parts(1), 3))
        assert [call for call in gpu.calls if call.kind == "pageable"] == []
    assert engine.statistics.decoding_steps and not engine.statistics.eager_steps
    expected = zoo.oracle(FAMILY).run(chat_parts(1), token_ids(sequence)[:-1]).logits[-3:]
    logprobs = expected.log_softmax(1)[range(3), token_ids(sequence)]
    assert [token.logprob for token in sequence.answer] == pytest.approx(logprobs, abs=0.03)
