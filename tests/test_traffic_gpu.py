"""A GPU's traffic is recorded without a wait for the device."""

from contextlib import closing

import pytest
import torch

from tests.support.checkpoints import chat_parts, picture
from tests.support.driving import (
    random_draft,
)
from tests.support.gpu import cuda_target
from tests.support.traffic import Shard, assert_is_oracles
from tgi_eagle.drafts.kinds import create_drafter


@pytest.mark.gpu
def test_a_gpus_samples_are_what_transformers_computes(zoo, tmp_path):
    target, oracle = cuda_target(zoo, "qwen2_5_vl", "gpu"), zoo.oracle("qwen2_5_vl")
    drafter = create_drafter(random_draft(target), target)
    chats = [[picture(1), "Look at this picture. ", question] for question in ("What?", "Why?")]
    with closing(Shard(tmp_path, target, drafter, 3, 512, cuda_graphs=(1,))) as served:
        sequences = [served.ask(parts, 40) for parts in chats]
        samples = served.samples()
    assert sequences[1].reused_prompt_tokens
    for sample, parts, sequence in zip(samples, chats, sequences, strict=True):
        assert_is_oracles(sample, oracle, parts, sequence, noise=0.05)  # of float16's sums


@pytest.mark.interpreted
def test_recording_adds_no_wait_for_the_gpu(zoo, tmp_path):
    pytest.importorskip("triton")
    from tests.support.fake_cuda import fake_cuda
    from tests.test_cuda_devices import TREE_KERNELS, gpu_target

    with fake_cuda(TREE_KERNELS.__contains__) as gpu:
        target = gpu_target(zoo, "qwen2_5_vl")
        drafter = create_drafter(random_draft(target), target)
        with closing(Shard(tmp_path, target, drafter, 3, 512, cuda_graphs=(1,))) as served:
            pending = []
            served.recorder._writer.submit = pending.append  # the fake knows only one thread
            gpu.calls.clear()
            served.ask(chat_parts(1), 40)
            (sample,) = pending
            assert {kind for kind, caller in gpu.calls if caller == "to_host"} == {"download"}
            ours = ("StateWindow", "PendingSample", "TrafficRecorder")
            assert not [call for call in gpu.calls if call.caller.startswith(ours)]
            assert not any(rows.is_cuda for rows in sample.states + sample.image_embeddings)
            # The fake fails this if it reads a copy that has not arrived.
            features = sample.features(torch.ones(target.spec.hidden_size).numpy(), 1e-6)
            assert len(features.answer_positions) == 39 and len(features.image_embeddings)
