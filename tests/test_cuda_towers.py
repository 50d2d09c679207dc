"""The vision towers on the cuda backend: flash attention, batches, and a stream of their own."""

import math
import shutil

import pytest
import torch

from tests.support.checkpoints import VISION_FAMILIES, edit_json, picture
from tests.support.driving import add, answer, finish, make_engine, make_request, token_ids
from tests.support.gpu import PLACES, HostReads, cuda_backend, cuda_target
from tests.support.towers import SlowStream, tower_attention_calls_a_layer
from tests.test_towers import their_features
from tgi_eagle.backends.base import Rotation
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine import encoder_batches
from tgi_eagle.engine.encoder_queue import EncoderQueue, encode_images, probe_towers
from tgi_eagle.loading.target import load_target
from tgi_eagle.towers import loader

PICTURES = [picture(0, (170, 60)), picture(1, (60, 120)), picture(2, (9, 9))]


def error(ours, expected):
    return (ours.float().cpu() - expected.float().cpu()).norm() / expected.float().cpu().norm()


def encoded(target, pictures):
    target.input_processor.image_cache.clear()
    prompt = make_request(target, pictures).prompt
    encode_images(target, prompt)
    return [placed.image.features for placed in prompt.images]


def watch_passes(target):
    """A list that gets the number of patches of each pass."""
    passes, encode, vision = [], target.vision.encode, target.vision

    def watched(tiles, grids):
        assert tiles.dtype == torch.uint8
        passes.append(len(tiles) * vision.count_patches(tiles[:1]))
        return encode(tiles, grids)

    vision.encode = watched
    return passes


@pytest.mark.parametrize(("heads", "head_dim"), [(3, 6), (2, 72), (16, 80)])
@pytest.mark.parametrize("place", PLACES)
def test_attention_in_windows_and_in_whole_pictures(place, heads, head_dim):
    backend, rows = cuda_backend(place, torch.float16), 23
    torch.manual_seed(0)
    angles = torch.randn(rows, head_dim // 2)
    rotation = Rotation(angles.cos(), angles.sin())
    ours = backend.encoder_attention(rows, heads, head_dim)
    theirs = ReferenceBackend().encoder_attention(rows, heads, head_dim)
    for cu_seqlens, is_rotated in ([0, 1, 9, 17, 23], True), ([0, 9, 23], True), ([0, 23], False):
        qkv = torch.randn(rows, 3 * heads * head_dim)
        uploaded = Rotation(*map(backend.upload, rotation)) if is_rotated else None
        ours.store(backend.upload(qkv).half(), 0, uploaded)
        theirs.store(qkv, 0, rotation if is_rotated else None)
        assert error(ours.attend(0, rows, cu_seqlens), theirs.attend(0, rows, cu_seqlens)) < 2e-3
    for start, cu_seqlens in (1, [0, 23]), (0, [0, 24]), (0, [0, 30, 23]):
        with pytest.raises(IndexError):
            ours.attend(start, rows, cu_seqlens)


@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.parametrize("place", PLACES)
def test_a_batch_has_the_features_of_transformers_and_of_each_alone(zoo, place, family):
    target, tolerance = cuda_target(zoo, family, place), 5e-6 if place == "cpu" else 5e-3
    passes = watch_passes(target)
    batched = encoded(target, PICTURES)
    assert len(passes) == 1
    for image, features in zip(PICTURES, batched, strict=True):
        assert error(features, their_features(zoo.oracle(family), image)) < tolerance
        assert features.untyped_storage().nbytes() == features.nbytes  # as the cache counts it
    assert error(batched[2], encoded(target, PICTURES[2:])[0]) < tolerance


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
@pytest.mark.parametrize("place", PLACES)
def test_odd_widths_are_padded_and_change_nothing(zoo, monkeypatch, place, family):
    backend = cuda_backend(place)
    assert loader.TowerLoader(None, backend, None).aligned(3420) == 3424
    monkeypatch.setattr(loader, "_GPU_ALIGNMENT", 32)  # which the tiny towers' widths miss
    target, shapes, linear = cuda_target(zoo, family, place), set(), torch.nn.functional.linear

    def watched(rows, matrix, bias=None):
        shapes.update(matrix.shape)
        return linear(rows, matrix, bias)

    expected = their_features(zoo.oracle(family), PICTURES[2])
    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    assert error(encoded(target, PICTURES[2:])[0], expected) < (5e-6 if place == "cpu" else 5e-3)
    assert {"gemma3": 64, "qwen2_5_vl": 1184}[family] in shapes  # the patch embedding's
    assert 32 in shapes and 24 not in shapes


@pytest.mark.parametrize("place", PLACES)
def test_1080p_pictures_take_one_attention_call_a_layer(zoo, place):
    assert tower_attention_calls_a_layer(zoo, place, pictures=2) == 1


@pytest.mark.parametrize("place", PLACES)
def test_a_pass_uploads_its_tiles_and_three_tensors_and_reads_nothing(zoo, place):
    target = cuda_target(zoo, "qwen2_5_vl", place)
    prompt, upload, uploads = make_request(target, PICTURES[:2]).prompt, target.backend.upload, []

    def watched(tensor):
        uploads.append(tensor.dtype)
        return upload(tensor)

    target.backend.upload = watched
    with HostReads() as reads:
        encode_images(target, prompt)
    assert not reads.calls
    # The order of the cells, and the bounds of windows and of pictures.
    assert [kind for kind in uploads if kind != torch.uint8] == [torch.int64, *[torch.int32] * 2]


class Serving:
    """A queue with sequences, and a tower whose launches take three polls."""

    def __init__(self, zoo, family, place="cpu"):
        self.target = cuda_target(zoo, family, place)
        self.stream = self.target.backend.side_stream = SlowStream(polls=3)
        self.passes = watch_passes(self.target)
        self.engine = make_engine(self.target)
        self.queue = EncoderQueue(self.target, self.engine.statistics)

    def submit(self, *pictures):
        sequence = add(self.engine, make_request(self.target, pictures))
        for placed in sequence.prompt.images:
            self.queue.submit(sequence, placed)
        return sequence

    def drain(self):
        for _ in range(30):
            if self.queue.has_work:
                self.queue.step(wait=True)
        assert not self.queue.has_work


def image_of(sequence):
    return sequence.prompt.images[0].image


@pytest.mark.interpreted
def test_requests_share_a_batch_and_later_ones_the_next(zoo):
    serving = Serving(zoo, "idefics3")
    queue, stream = serving.queue, serving.stream
    first = [serving.submit(PICTURES[index]) for index in (0, 1, 0)]
    queue.step()
    late = serving.submit(PICTURES[2])
    for _ in range(2):
        queue.submit(first[0], first[0].prompt.images[0])
        queue.step()
    assert stream.launches == 1 and all(image_of(each).tiles for each in first)
    queue.step()
    assert not any(image_of(each).tiles for each in first)
    assert (stream.launches, stream.waits, queue.has_work) == (2, 0, True)
    assert image_of(late).tiles
    queue.step(wait=True)
    assert (stream.launches, stream.waits, queue.has_work) == (2, 1, False)
    assert serving.passes == [6 * 16, 5 * 16] and serving.engine.statistics.tower_calls == 11


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("family", "bound", "most", "passes"),
    [
        ("idefics3", "MAX_PATCHES", 70, [64, 64, 48]),  # tiles of 16, in pictures of 3, 3 and 5
        ("idefics3", "MAX_TILES", 6, [96, 80]),
        ("qwen2_5_vl", "MAX_PATCHES", 40, [48, 32, 16]),
        ("qwen2_5_vl", "MAX_PATCHES", 70, [48 + 16, 32]),
    ],
)
def test_a_batch_keeps_its_bounds(zoo, monkeypatch, family, bound, most, passes):
    monkeypatch.setattr(encoder_batches, bound, most)
    serving = Serving(zoo, family)
    sequences = [serving.submit(image) for image in PICTURES]
    serving.drain()
    assert serving.passes == passes
    for sequence, image in zip(sequences, PICTURES, strict=True):
        assert error(image_of(sequence).features, their_features(zoo.oracle(family), image)) < 5e-6


@pytest.mark.interpreted
@pytest.mark.parametrize("fault", ["memory", "shape", "placeholders"])
def test_a_batch_that_fails_costs_only_the_requests_at_fault(zoo, fault):
    serving = Serving(zoo, "qwen2_5_vl")
    vision, encode = serving.target.vision, serving.target.vision.encode
    bad_image = serving.target.input_processor.prepare_image(PICTURES[0], "")

    def cramped(tiles, grids):
        if len(tiles) > 40:
            raise torch.OutOfMemoryError("no room")
        return encode(tiles, grids)

    if fault == "memory":
        vision.encode = cramped
    elif fault == "shape":
        bad_image.tiles = [bad_image.tiles[0][:-4]]
    else:
        bad_image.text += vision.placeholder
    before, bad, after, also_bad = (serving.submit(PICTURES[index]) for index in (1, 0, 2, 0))
    serving.drain()
    cause = {"memory": "no room", "shape": "do not fill", "placeholders": "differ in number"}[fault]
    assert cause in bad.error and also_bad.error == bad.error and bad_image.tiles
    for sequence, image in (before, PICTURES[1]), (after, PICTURES[2]):
        expected = their_features(zoo.oracle("qwen2_5_vl"), image)
        assert sequence.error is None and error(image_of(sequence).features, expected) < 5e-6


@pytest.mark.interpreted
def test_aborted_requests_leave_a_shared_image_and_the_batch_in_flight(zoo):
    serving = Serving(zoo, "qwen2_5_vl")
    flying = serving.submit(PICTURES[2])
    serving.queue.step()
    dropped, _, sharing = (serving.submit(PICTURES[index]) for index in (0, 1, 1))
    serving.queue.drop_unwanted([sharing])
    serving.drain()
    assert serving.passes == [16, 32]
    assert [bool(image_of(each).tiles) for each in (flying, dropped, sharing)] == [0, 1, 0]


@pytest.mark.interpreted
def test_an_answer_goes_on_while_the_tower_runs(zoo):
    serving = Serving(zoo, "qwen2_5_vl")
    engine, target = serving.engine, serving.target
    running = add(engine, make_request(target, ["a"], 200))
    while not running.answer:
        engine.step()
    waiting = add(engine, make_request(target, [PICTURES[2]], 2))
    for _ in range(3):
        engine.step()
    assert (len(running.answer), serving.stream.launches, serving.stream.waits) == (4, 1, 0)
    assert image_of(waiting).tiles
    engine.abort(running.id)
    finish(engine, waiting)
    assert token_ids(waiting) == zoo.oracle("qwen2_5_vl").greedy([PICTURES[2]], 2)


@pytest.mark.gpu
def test_features_from_a_real_stream_are_read_only_once_they_are_done(zoo):
    target = cuda_target(zoo, "qwen2_5_vl", "gpu")
    expected, encode = encoded(target, PICTURES), target.vision.encode
    target.input_processor.image_cache.clear()
    streams = []

    def slow(tiles, grids):
        streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(1 << 28)  # cycles, so that unfinished features would be seen
        return encode(tiles, grids)

    target.vision.encode = slow
    engine = make_engine(target)
    sequence = answer(engine, make_request(target, PICTURES, 2))
    assert streams and torch.cuda.current_stream() not in streams
    for placed, features in zip(sequence.prompt.images, expected, strict=True):
        assert error(placed.image.features, features) < 5e-3


@pytest.mark.parametrize(
    ("family", "passes"), [("llama", None), ("gemma3", [64]), ("qwen2_5_vl", [100])]
)
@pytest.mark.parametrize("place", PLACES)
def test_the_probe_encodes_a_full_batch_on_the_side_stream(zoo, monkeypatch, place, family, passes):
    monkeypatch.setattr(encoder_batches, "MAX_PATCHES", 102)
    target = cuda_target(zoo, family, place)
    stream = target.backend.side_stream = SlowStream(polls=3)
    seen = target.vision and watch_passes(target)
    probe_towers(target)
    assert (seen, stream.waits) == (passes, 1 if passes else 0)
    assert target.input_processor.image_cache.size_bytes == 0


@pytest.mark.parametrize(
    ("edge", "context", "patches"),
    [
        (None, 128_000, 65_536),
        (3000, 128_000, 4 * 108**2),
        (1024, 128_000, 32_768),
        (None, 9000, 36_000),
    ],
)
def test_the_probe_is_as_large_as_qwens_processor_allows(zoo, tmp_path, edge, context, patches):
    folder = shutil.copytree(zoo.folder("qwen2_5_vl"), tmp_path / "model")
    size = {"shortest_edge": 3136, "longest_edge": 12_845_056}  # as published
    edit_json(folder / "preprocessor_config.json", size=size)
    text = zoo.oracle("qwen2_5_vl").model.config.text_config.to_dict()
    edit_json(folder / "config.json", text_config=text | {"max_position_embeddings": context})
    target = load_target(ModelOptions(str(folder), max_image_edge=edge), ReferenceBackend())

    def no_room(tiles, grids):
        assert len(tiles) == 4 * sum(map(math.prod, grids)) == patches
        raise torch.OutOfMemoryError

    target.vision.encode = no_room
    with pytest.raises(torch.OutOfMemoryError):
        probe_towers(target)
