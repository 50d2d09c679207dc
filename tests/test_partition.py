from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.thread_ranks import thread_ranks
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import RankLostError, SetupError
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.partition import TpPartition
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.layers.tensor_parallel import Driver, worker_loop
from tgi_eagle.layers.weights import StoredTensor, Weights


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (28, 4), (9, 3), (4, 1), (40, 40)])
def test_any_number_of_ranks_covers_each_head_once(zoo, heads, kv_heads):
    spec = replace(zoo.target("llama").spec, heads=heads, kv_heads=kv_heads)
    for ranks in range(1, heads + 1):
        slices = [TpPartition.of(spec, rank, ranks) for rank in range(ranks)]
        for name, whole in (("heads", heads), ("inner", 76), ("vocabulary", spec.vocab_size)):
            assert [unit for each in slices for unit in getattr(each, name)] == list(range(whole))
        for each in slices:
            assert {head * kv_heads // heads for head in each.heads} == set(each.kv_heads)
            assert len(each.kv_heads) <= len(slices[0].kv_heads)
    with pytest.raises(SetupError, match=f"exceeds the model's {heads} attention heads"):
        TpPartition.of(spec, 0, heads + 1)


def test_a_rank_reads_only_its_slice_of_each_matrix(zoo):
    target, shares = zoo.target("qwen2_5_vl"), {}

    def counting(name, stored):
        def read(part):
            tensor = stored.read(part)
            shares[name] = tensor.numel() / stored.read(()).numel()
            return tensor

        return StoredTensor(stored.shape, read)

    weights = Weights("", {name: counting(name, t) for name, t in target.weights.stored.items()})
    DecoderStack(
        LayerLoader(target.spec, weights, ReferenceBackend(), ProcessGroup(rank=1, size=2))
    )
    matrices = [share for name, share in shares.items() if "norm" not in name]
    assert (len(matrices), max(matrices)) == (4 * 10 + 1, 0.5)


def test_a_worker_refuses_an_unknown_call(zoo):
    ranks, target = thread_ranks(2), zoo.target("llama")
    stack = DecoderStack(LayerLoader(target.spec, target.weights, target.backend, ranks[1]))
    with ThreadPoolExecutor(1) as thread:
        worker = thread.submit(worker_loop, stack)
        with Driver(ranks[0]).broadcast_call("reload"):
            pass
        with pytest.raises(RankLostError, match="unknown call 'reload'"):
            worker.result()


@pytest.mark.parametrize(("ranks", "work"), [(1, [20]), (2, [10, 10]), (3, [8, 6, 6])])
def test_jobs_are_shared_out_evenly(ranks, work):
    costs = [8, 1, 5, 1, 4, 1]
    owners = ProcessGroup(size=ranks).share_out(costs)
    done = [0] * ranks
    for cost, owner in zip(costs, owners, strict=True):
        done[owner] += cost
    assert done == work
