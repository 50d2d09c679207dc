"""The cuda backend's attention against the reference backend's."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.flash import install_flash_attn_double
from tests.support.gpu import PLACES, cuda_backend
from tests.support.steps import SLOTS, padded, random_step, step_of
from tgi_eagle.backends.base import AttentionSpec, Norm
from tgi_eagle.backends.reference import ReferenceBackend, visible_slots
from tgi_eagle.core.kv_cache import FP8_DTYPES, KVCache, KVCacheShape
from tgi_eagle.layers.rotary import Rotary, plain_frequencies

TOLERANCES = {torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
KERNELS = "tgi_eagle.backends.cuda.kernels"


def attended(backend, step, spec, qkv, old, query_rows, stored):
    """On a cache that holds `old`, `[key or value, slots, kv_heads, head_dim]`."""
    step = replace(step, **{name: backend.upload(t) for name, t in step.tensors.items()})
    if spec.query_norm:
        query_norm, key_norm = (
            Norm(backend.upload(norm.weight), norm.eps) for norm in (spec.query_norm, spec.key_norm)
        )
        spec = replace(spec, query_norm=query_norm, key_norm=key_norm)
    slots, shape = old.shape[1], KVCacheShape(2, spec.kv_heads, spec.head_dim)
    scales = [(1, 1), (0.5, 0.25)] if stored else None
    cache = KVCache(shape, slots, backend.device, stored or backend.dtype, scales)
    cache.write(1, backend.indices(range(slots)), *backend.upload(old).to(backend.dtype))
    rotation = Rotary(plain_frequencies(100.0, spec.head_dim))(step.rotary_positions)
    attention = backend.attention(step, cache, query_rows and backend.indices(query_rows))
    wider = backend.upload(torch.nn.functional.pad(qkv, (16, 16))).to(backend.dtype)
    return attention(wider[:, 16:-16], 1, spec, rotation).float().cpu()


def assert_as_the_reference(
    backend, step, spec, slots=SLOTS, *, query_rows=None, stored=None, own_rows=None
):
    """Slots that no row sees hold NaN. If there are `own_rows`, the others only pad."""
    rows = len(step.tokens)
    qkv = torch.randn(rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim).to(backend.dtype)
    old = torch.full((2, slots, spec.kv_heads, spec.head_dim), torch.nan, dtype=backend.dtype)
    seen = torch.cat([visible_slots(step, row, spec.window) for row in range(rows)]).unique()
    old[:, seen] = torch.randn_like(old[:, seen])

    actual = attended(backend, step, spec, qkv, old, query_rows, stored)
    if own_rows is not None:
        assert actual.isfinite().all()
        actual, query_rows = actual[own_rows], own_rows.tolist()
    expected = attended(ReferenceBackend(), step, spec, qkv, old, query_rows, stored)
    # In 8 bits, a key that differs in its last bit may land on the neighbouring value.
    tolerance = 0.25 if stored and backend.dtype != torch.float32 else TOLERANCES[backend.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def random_case(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    kv_heads, head_dim = rng.choice([1, 2]), rng.choice([12, 64, 80, 128, 256])
    heads, window = kv_heads * rng.choice([1, 2, 3, 7]), rng.choice([None, None, 1, 3, 17])
    norms = [Norm(1 + torch.randn(head_dim) / 4, 1e-6) if seed % 2 else None for _ in "qk"]
    step = random_step(rng, rng.choice([1, 5, 16]), prefix_start=rng.choice([0, 1]))
    return step, AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *norms)


@pytest.fixture
def plans(monkeypatch):
    """Every plan of paged attention that is made."""
    paged = pytest.importorskip("tgi_eagle.backends.cuda.paged")
    made, make_plan = [], paged.make_plan

    def record(*arguments):
        made.append(make_plan(*arguments))
        return made[-1]

    monkeypatch.setattr(paged, "make_plan", record)
    return made


@pytest.fixture
def gathers(monkeypatch):
    """The number of keys in each gather."""
    prefill = pytest.importorskip("tgi_eagle.backends.cuda.prefill")
    counts, gather = [], prefill.gather

    def record(*arguments):
        keys, values = gather(*arguments)
        counts.append(len(keys))
        return keys, values

    monkeypatch.setattr(prefill, "gather", record)
    return counts


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("place", PLACES)
def test_the_kernel_on_random_trees_windows_spans_and_pages(place, seed):
    sixteen = torch.bfloat16 if place == "gpu" and seed % 8 else torch.float16
    backend = cuda_backend(place, sixteen if seed % 4 == 0 else None)
    step, spec = random_case(seed)
    picked = sorted(random.Random(seed).sample(range(len(step.tokens)), 3))
    assert_as_the_reference(backend, step, spec, query_rows=None if seed % 3 else picked)


@pytest.mark.parametrize("place", PLACES)
def test_a_group_of_heads_that_fills_a_program(place):
    step, _ = random_case(0)
    assert_as_the_reference(cuda_backend(place), step, AttentionSpec(40, 1, 16, 0.25))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("place", PLACES)
def test_padding_rows_may_stand_anywhere(place, seed, monkeypatch):
    backend = cuda_backend(place)
    if seed % 2:  # with splits, as for a long context
        backend.multiprocessors = 8
        monkeypatch.setattr(f"{KERNELS}.attention_plan._MIN_SPLIT_KEYS", 4)
    step, spec = random_case(seed)
    step, own_rows = padded(random.Random(seed), step, spare_slot=SLOTS)
    assert_as_the_reference(backend, step, replace(spec, heads=4, kv_heads=1), own_rows=own_rows)


@pytest.mark.parametrize(("window", "query_rows"), [(None, None), (300, None), (None, [0, 3, 76])])
@pytest.mark.parametrize("place", PLACES)
def test_a_long_sequence_among_short_ones_is_split(place, window, query_rows, plans):
    backend, _ = cuda_backend(place), torch.manual_seed(0)
    backend.multiprocessors = 132
    sequences = [(2300, 1, [], 2), (5, 59, [], 0), (700, 1, [], 14)]
    step = step_of(random.Random(0), sequences, slots=3200)
    spec = AttentionSpec(4, 2, 16, 0.25, window)
    assert_as_the_reference(backend, step, spec, 3200, query_rows=query_rows)
    (plan,) = plans
    assert plan.splits[[0, len(plan.splits) // 2, -1]].tolist() == (
        [2, 1, 2] if window else [17, 1, 5]
    )


@pytest.mark.parametrize("place", PLACES)
def test_the_splits_fill_the_gpu_whatever_the_batch(place):
    backend = cuda_backend(place)
    from tgi_eagle.backends.cuda.kernels.attention_plan import count_parts, make_plan

    def programs(*lengths):
        """Those that work, for each of Llama-8B's KV heads on an H100. A length of 0 pads."""
        ends = backend.indices(lengths)
        step = replace(
            random_step(random.Random(0), 16, 0),
            owners=backend.indices(range(len(lengths))),
            logical_positions=ends - 1,
            prefix_ends=ends,
        )
        plan = make_plan(step, None, 16, None, count_parts(len(lengths), 8, None, 132))
        work = plan.work.cpu()
        return work[work >= 0].bincount().tolist()

    assert programs(100) == [1]
    assert programs(1024) == [8]
    assert programs(100_000) == [63]
    assert programs(8192, 0, 0, 0) == [64, 1, 1, 1]
    assert programs(*[8192] * 4) == [16] * 4
    assert programs(*[8192] * 70) == [1] * 70
    assert programs(*[100] * 69, 30_000) == [1] * 69 + [53]
    assert count_parts(1, 8, 64, 132) == 0


@pytest.mark.parametrize("stored", FP8_DTYPES.values(), ids=list(FP8_DTYPES))
@pytest.mark.parametrize("seed", [0, 2, 4])  # without norms, whose last bit could flip a rounding
@pytest.mark.parametrize("place", PLACES)
def test_an_eight_bit_cache_with_scales(place, seed, stored):
    backend = cuda_backend(place)
    backend.flash_rows = 8
    assert_as_the_reference(backend, *random_case(seed), stored=stored)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("place", PLACES)
def test_prefill_on_pytorchs_flash_kernel(place, seed):
    backend = cuda_backend(place)
    backend.flash_rows, backend.varlen = 2, None
    assert_as_the_reference(backend, *random_case(seed))


@pytest.mark.interpreted
def test_our_calls_into_flash_attn(monkeypatch):
    double = install_flash_attn_double(monkeypatch)
    backend = cuda_backend("cpu", torch.float16)
    backend.flash_rows = 2
    for seed in range(8, 12):
        assert_as_the_reference(backend, *random_case(seed))
    assert double.calls >= 8


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_prefill_on_flash_attn(seed):
    pytest.importorskip("flash_attn")
    backend = cuda_backend("gpu")
    backend.flash_rows = 2
    assert_as_the_reference(backend, *random_case(seed))


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("place", PLACES)
def test_images_need_neither_the_paged_kernel_nor_a_second_gather(place, window, plans, gathers):
    backend, _ = cuda_backend(place), torch.manual_seed(0)
    images = [range(25, 35), range(40, 60), range(60, 70), range(90, 100)]  # the first is begun
    step = step_of(random.Random(0), [(0, 9, [range(2, 6)], 0), (30, 70, images, 0)], SLOTS)
    assert_as_the_reference(backend, step, AttentionSpec(4, 2, 16, 0.25, window))
    assert (plans, gathers) == ([], [9 + 70 + (11 if window else 30)])


@pytest.mark.parametrize(
    ("start", "window", "stored", "expected"),
    [
        (0, None, None, []),
        (0, None, torch.float8_e5m2, [40]),
        (300, None, None, [310] * 4),
        (300, 41, None, [150, 50]),
    ],
)
@pytest.mark.parametrize("place", PLACES)
def test_prefill_gathers_few_keys_at_a_time(place, start, window, stored, expected, gathers):
    backend, _ = cuda_backend(place), torch.manual_seed(0)
    backend.flash_rows = 10
    step = step_of(random.Random(0), [(start, 10, [], 0)] * 4, slots=1600)
    spec = AttentionSpec(4, 2, 16, 0.25, window)
    assert_as_the_reference(backend, step, spec, 1600, stored=stored)
    assert gathers == expected


def test_a_chunk_that_ends_inside_an_image_has_no_chain():
    assert not step_of(random.Random(0), [(0, 9, [range(5, 12)], 0)], SLOTS).chains
