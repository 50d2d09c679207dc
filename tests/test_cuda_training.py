"""What the trainer does differently on a GPU."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.driving import random_draft
from tests.support.gpu import PLACES, cuda_target
from tests.support.zoo import TINY_CAPTURE, TINY_TRAINING, write_prompts
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train import engines
from tgi_eagle.train.capture import Capturer, Task
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.store import Dataset
from tgi_eagle.train.trainer import Trainer


class Products(TorchDispatchMode):
    """The types of all matrix products, those of the backward pass and the optimiser included."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.dtypes.add(result.dtype)
        return result


def prompts(tmp_path, count):
    return Dataset.survey(write_prompts(tmp_path / "rows.jsonl", "llama", count), Skips())


@pytest.mark.parametrize("place", PLACES)
def test_a_gpu_multiplies_in_bfloat16_unless_told_not_to(zoo, tmp_path, place):
    cpu, gpu = zoo.target("llama"), cuda_target(zoo, "llama", place)
    draft = random_draft(cpu)
    settings = replace(TINY_CAPTURE, max_new_tokens=8, aux_boundaries=draft.config.aux_layer_ids)
    tasks = [Task(number, row, "0") for number, row in enumerate(prompts(tmp_path, 2))]
    samples = [features for _, features in Capturer(cpu, settings, Skips()).capture(tasks)]
    losses = []
    for target, asked, dtype in (
        (cpu, False, torch.float32),
        (gpu, False, torch.float32),
        (gpu, None, torch.bfloat16),
    ):
        trainer = Trainer(draft, target, replace(TINY_TRAINING, mixed_precision=asked))
        with Products() as products:
            losses.append(trainer.learn(samples, 12, learning_rate=0.01, update=0))
        assert products.dtypes == {dtype}
    assert losses[1:] == pytest.approx(2 * losses[:1], rel=0.02)


@pytest.mark.parametrize("place", PLACES)
def test_a_gpu_captures_long_chunks_and_whole_batches_in_graphs(zoo, monkeypatch, place):
    monkeypatch.setattr(engines, "Engine", lambda target, drafter, limits, observer: limits)
    limits = engines.private_engine(cuda_target(zoo, "llama", place))
    assert (limits.max_prefill_tokens, max(limits.cuda_graphs)) == (4096, engines._GPU_BATCH)
    assert engines.private_engine(zoo.target("llama")).max_prefill_tokens == 256


@pytest.mark.gpu
def test_a_draft_learns_on_a_gpu(zoo, tmp_path):
    target = cuda_target(zoo, "llama", "gpu", torch.bfloat16)
    settings = replace(TINY_TRAINING, mixed_precision=None)
    run = Run(target, DraftShape(draft_vocab_size=240), settings, tmp_path, tmp_path / "work")
    assert run.from_data(prompts(tmp_path, 100), TINY_CAPTURE).tokens_per_step > 1.5
