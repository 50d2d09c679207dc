"""The graph double fails where a CUDA graph would, for faults that are planted in the engine."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support.driving import answer, make_engine, make_request, token_ids
from tests.support.gpu import cuda_target
from tests.support.graph_double import CaptureError, RecorderDouble
from tgi_eagle.backends.cuda import transfer
from tgi_eagle.backends.cuda.graphs import Graphs
from tgi_eagle.engine import device_verifier

pytestmark = pytest.mark.interpreted


def bake_in_a_scalar(patch):
    """The newest token reaches the pass as a Python number, and not only in the upload."""
    lay_out, run = device_verifier.decoding_arrays, device_verifier.DeviceVerifier._run
    on_host = {}

    def remembering(*arguments):
        arrays = lay_out(*arguments)
        on_host["token"] = int(arrays["tokens"][0])
        return arrays

    def filling(self, shape, inputs, edits, batch):
        if not batch:
            inputs["tokens"].fill_(on_host["token"])
        return run(self, shape, inputs, edits, batch)

    patch.setattr(device_verifier, "decoding_arrays", remembering)
    patch.setattr(device_verifier.DeviceVerifier, "_run", filling)


def leave_a_stale_buffer(patch):
    """Each upload replaces the graphs' buffer, instead of filling it."""

    def replacing(self, arrays, tensors):
        packed = transfer.pack(arrays, self._packed.device)
        self._packed = torch.zeros_like(self._packed)
        self._packed[: len(packed)] = packed

    patch.setattr(Graphs, "_copy_in", replacing)


@pytest.mark.parametrize("plant", [None, bake_in_a_scalar, leave_a_stale_buffer])
def test_a_planted_fault_shows_only_in_a_graph(zoo, monkeypatch, plant):
    target, expected = cuda_target(zoo, "llama", "cpu"), zoo.oracle("llama").greedy(["a"], 3)
    if plant:
        plant(monkeypatch)

    def tokens(cuda_graphs):
        engine = make_engine(target, cuda_graphs=cuda_graphs)
        return token_ids(answer(engine, make_request(target, ["a"], 3)))

    assert (tokens(cuda_graphs=(1,)) == expected) == (plant is None)
    assert plant is None or tokens(cuda_graphs=()) == expected


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0, 2.0]),
    ],
)
def test_what_needs_the_host_cannot_be_captured(work):
    numbers = torch.ones(2)
    with pytest.raises(CaptureError):
        RecorderDouble().capture(lambda: work(numbers))


def test_a_tensor_in_the_graphs_pool_does_not_last():
    numbers, kept, made = torch.ones(2), torch.zeros(2), []
    replay = RecorderDouble().capture(lambda: made.append(numbers + 1) or kept.copy_(made[0]))
    numbers.fill_(5)
    replay()
    assert kept.tolist() == [6, 6] and made[0].isnan().all()
