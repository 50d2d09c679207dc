"""A tied head that is quantised at load is also the embeddings, on every backend."""

from dataclasses import replace

import pytest
import torch

from tests.support.gpu import PLACES, HostReads, cuda_backend
from tgi_eagle.backends.base import Projection
from tgi_eagle.backends.cpu import CpuBackend
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.backends.rounding import round_to_fp8, round_to_int4, round_to_int8
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.vocabulary import EMBEDDINGS, head_name, load_embeddings, load_head
from tgi_eagle.loading.stored import open_model

each_rounding = pytest.mark.parametrize("rounding", [round_to_int8, round_to_fp8])


@pytest.fixture(scope="module")
def model(zoo):
    model = open_model(str(zoo.folder("gemma3")))
    assert head_name(model.spec, model.weights) == EMBEDDINGS
    return model


def load(model, backend, ranks=1, rank=0, **types):
    weights = replace(model.weights, **types)
    head = load_head(LayerLoader(model.spec, weights, backend, ProcessGroup(rank, ranks)))
    return head, load_embeddings(model.spec, model.weights, backend, head)


@each_rounding
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("make_backend", [CpuBackend, ReferenceBackend])
def test_embeddings_and_logits_are_those_of_the_rounded_table(model, make_backend, ranks, rounding):
    torch.manual_seed(0)
    table, backend = rounding(model.read_embeddings()).dequantize().contiguous(), make_backend()
    loaded = [load(model, backend, ranks, rank, head_type=rounding) for rank in range(ranks)]
    tokens, lookup = torch.randperm(len(table)), loaded[0][1]
    assert torch.equal(backend.record(lambda ids: (lookup(ids),))(tokens)[0], table[tokens])
    logits = torch.cat([head.linear(table[:3]) for head, _ in loaded], dim=1)
    assert (logits - table[:3] @ table.T).norm() < 1e-4 * logits.norm()


@each_rounding
@pytest.mark.parametrize("place", PLACES)
def test_a_gpu_looks_the_same_values_up_without_a_wait(model, place, rounding):
    backend = cuda_backend(place, torch.float16)
    _, lookup = load(model, backend, head_type=rounding)
    tokens = backend.indices([200, 30, 30])
    with HostReads() as reads:
        rows = lookup(tokens)
    table = rounding(model.read_embeddings()).dequantize().half()
    assert torch.equal(rows.cpu(), table[[200, 30, 30]]) and not reads.calls


def test_a_cpu_holds_the_rounded_table_once(model):
    backend, table = CpuBackend(), model.read_embeddings()
    _, lookup = load(model, backend, head_type=round_to_int8)
    head_alone = CpuBackend()
    head_alone.linear(Projection(round_to_int8(table)))
    assert lookup.table_bytes == 0 and backend.packed_bytes == head_alone.packed_bytes


def test_beside_a_float_head_the_embeddings_stay_as_they_are(model):
    table = model.read_embeddings()
    _, lookup = load(model, CpuBackend(), weight_type=round_to_int4)
    assert torch.equal(lookup(torch.arange(len(table))), table.float())
    assert lookup.table_bytes == table.nbytes
