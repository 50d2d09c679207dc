"""A folder that `--draft` names is watched: a new draft serves, and a bad one is refused."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import chat_parts, edit_json
from tests.support.driving import answer, make_request, random_draft
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import WEIGHTS, load_draft, save_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.language_model.small_model import SmallModelDrafter
from tgi_eagle.engine.builder import build_engine, open_draft
from tgi_eagle.engine.limits import SetAside
from tgi_eagle.loading.target import load_target
from tgi_eagle.shard.draft_swapper import DraftSwapper
from tgi_eagle.shard.draft_updates import DraftUpdates
from tgi_eagle.shard.draft_watcher import DraftWatcher
from tgi_eagle.shard.engine_loop import EngineLoop, OutputStream

FAMILY = "gemma3"


class Watched:
    """An engine that starts with an untrained draft. The test does the polling."""

    def __init__(self, zoo, folder, **options):
        self.target, self.folder, self.trained = (
            zoo.target(FAMILY),
            folder,
            zoo.trained_draft(FAMILY),
        )
        save_draft(random_draft(self.target), folder.resolve())
        options = ModelOptions(draft=str(folder), **{"speculate": 4} | options)
        self._watcher = DraftWatcher.if_local(options)
        draft = open_draft(options, self.target)
        set_aside = DraftUpdates(options).set_aside(self.target, draft)
        self.engine = build_engine(options, self.target, draft, set_aside=set_aside)
        self.loop = EngineLoop(self.engine)
        self._swapper = DraftSwapper(self.engine, self.loop, options)

    def poll(self, times=2):
        """Returns the swaps and the refusals so far."""
        for _ in range(times):
            self._watcher.poll(self.engine, self._swapper)
        return self.engine.statistics.draft_swaps, self.engine.statistics.draft_refusals

    def accepted(self):
        return answer(self.engine, make_request(self.target, chat_parts(0), 32)).stats.accepted

    def copy_trained(self):
        """In place, as `cp` does."""
        shutil.copytree(self.trained, self.folder, dirs_exist_ok=True)


@pytest.fixture
def watch(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # which would be most of these tests' time
    started = []

    def start(**options):
        started.append(Watched(zoo, tmp_path / "draft", **options))
        return started[-1]

    yield start
    for each in started:
        each.loop.close(10)


@pytest.mark.parametrize("way", ["overwritten", "renamed into place", "linked elsewhere"])
def test_a_new_draft_serves_once_its_files_have_settled(watch, tmp_path, way, caplog):
    if way == "linked elsewhere":
        (tmp_path / "draft").symlink_to(tmp_path / "first")
    watched = watch()
    assert watched.poll() == (0, 0) and watched.accepted() < 4
    if way == "overwritten":
        watched.copy_trained()
    else:
        watched.folder.rename(tmp_path / "old")
        assert watched.poll(1) == (0, 0)
        second = shutil.copytree(watched.trained, tmp_path / "second")
        if way == "renamed into place":
            second.rename(watched.folder)
        else:
            watched.folder.symlink_to(second)
    caplog.clear()
    with caplog.at_level(logging.INFO, "tgi_eagle"):
        assert [watched.poll(1) for _ in range(3)] == [(0, 0), (1, 0), (1, 0)]
    assert caplog.messages == [
        f"Draft {watched.folder}: eagle3 in the tgi-eagle layout, aux boundaries [0, 2, 4]",
        f"Swapped in the draft in {watched.folder}: eagle3",
    ]
    (watched.folder / "log.json").write_text("{}")
    assert watched.poll() == (1, 0) and watched.accepted() > 8


def cut_short(watched, monkeypatch):
    path = watched.folder / WEIGHTS
    path.write_bytes(path.read_bytes()[:5000])


def with_nan(watched, monkeypatch):
    draft = random_draft(watched.target)
    draft.tensors["fc.weight"][3, 5] = torch.nan
    save_draft(draft, watched.folder)


def too_large_to_read(watched, monkeypatch):
    watched.copy_trained()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))


def larger_than_what_is_set_aside(watched, monkeypatch):
    watched.engine.configure(replace(watched.engine.limits, fills_memory=True))
    save_draft(random_draft(watched.target, intermediate_size=2048), watched.folder)


def edited(**fields):
    return lambda watched, _: edit_json(watched.folder / "config.json", **fields)


DAMAGE = {
    "draft/model.safetensors: not a safetensors file": cut_short,
    "fc.weight holds values that are not finite": with_nan,
    "of memory are free": too_large_to_read,
    "its weights need": larger_than_what_is_set_aside,
    "target_layers is 99, but the target has": edited(target_layers=99),
    "but the config calls for": edited(intermediate_size=8),
    "not readable as JSON": lambda watched, _: (watched.folder / "config.json").write_text("{"),
    "the file is missing": lambda watched, _: (watched.folder / WEIGHTS).unlink(),
    "the folder is gone": lambda watched, _: shutil.rmtree(watched.folder),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_draft_is_refused_once_and_the_old_one_stays(watch, cause, caplog, monkeypatch):
    watched = watch()
    watched.copy_trained()
    assert watched.poll() == (1, 0)
    accepted = watched.accepted()
    caplog.clear()
    with monkeypatch.context() as patch:
        DAMAGE[cause](watched, patch)
        assert watched.poll(4) == (1, 1)
    (line,) = caplog.messages
    assert cause in line and "tgi-eagle-draft-" not in line
    assert watched.accepted() == accepted
    save_draft(random_draft(watched.target), watched.folder)
    assert watched.poll() == (2, 1) and watched.accepted() < accepted


def test_files_that_change_while_they_are_read_are_read_again(watch, monkeypatch):
    watched, copy = watch(), shutil.copyfile

    def copy_while_writing(source, destination):
        copy(source, destination)
        copy(watched.trained / WEIGHTS, watched.folder / WEIGHTS)

    watched.copy_trained()
    cut_short(watched, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_while_writing)
        assert watched.poll() == (0, 0)
    assert watched.poll() == (1, 0)


def test_a_smaller_model_may_take_a_drafts_place(zoo, watch, caplog):
    watched = watch()
    shutil.copytree(zoo.folder("gemma3_text"), watched.folder, dirs_exist_ok=True)
    assert watched.poll() == (1, 0)
    assert isinstance(watched.engine.head.drafter, SmallModelDrafter)
    assert answer(watched.engine, make_request(watched.target, chat_parts(0))).stats.drafted
    tensors = load_file(watched.folder / WEIGHTS)
    tensors["model.norm.weight"][0] = torch.inf
    save_file(tensors, watched.folder / WEIGHTS)
    assert watched.poll() == (1, 1) and "not finite" in caplog.text
    watched.copy_trained()
    assert watched.poll() == (2, 1) and watched.accepted() > 8
    assert not watched.engine.head.failures


def test_a_served_draft_maps_no_file(watch):
    if not (maps := Path("/proc/self/maps")).exists():
        pytest.skip("this needs Linux")
    watched = watch()
    assert str(watched.folder) not in maps.read_text()
    watched.copy_trained()
    assert watched.poll() == (1, 0)
    assert str(watched.folder) not in maps.read_text()
    assert "tgi-eagle-draft-" not in maps.read_text()


def test_the_overrides_and_the_tree_hold_for_a_new_draft(watch):
    watched = watch(draft_override=["rope_theta=9000"], tree="[[0],[1]]", speculate=2)
    watched.copy_trained()
    assert watched.poll() == (1, 0) and watched.accepted()
    assert watched.engine.head.drafter._config.rope_theta == 9000
    assert max(watched.engine.statistics.text_trees.by_depth) == 1


def test_only_a_folder_that_the_user_named_is_watched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lookup", "self", "mine"):
        Path(name).mkdir()
    assert DraftWatcher.if_local(ModelOptions(draft="mine"))
    for draft in (None, "lookup", "self", "org/on-the-hub", "shipped:smolvlm-256m-instruct"):
        assert DraftWatcher.if_local(ModelOptions(draft=draft)) is None
    for options in ({"speculate": 0}, {"learn": str(tmp_path / "mine")}):
        assert DraftWatcher.if_local(ModelOptions(draft="mine", **options)) is None


def test_room_is_set_aside_for_the_draft_that_will_be_learnt(zoo, tmp_path):
    target = zoo.target(FAMILY)
    options = ModelOptions(str(zoo.folder(FAMILY)), draft="lookup", learn=str(tmp_path))
    set_aside, learnt = DraftUpdates(options).set_aside(target, None), random_draft(target)
    assert set_aside.draft_slot_bytes == create_drafter(learnt, target).slot_bytes
    size = sum(tensor.nbytes for tensor in learnt.tensors_with_head(target).values())
    assert size <= set_aside.draft_weight_bytes <= set_aside.device_bytes / 2
    assert DraftUpdates(replace(options, learn=None)).set_aside(target, None) == SetAside()


@pytest.mark.gpu
def test_a_gpu_whose_cache_fills_its_memory_takes_a_draft_of_the_same_shape(zoo, tmp_path):
    from tgi_eagle.backends.cuda import open_gpu

    options = ModelOptions(
        str(zoo.folder(FAMILY)),
        draft=str(tmp_path),
        fills_memory=True,
        cuda_memory_fraction=0.3,
        cuda_graphs=(1, 2),
    )
    target = load_target(options, open_gpu(options))
    save_draft(first := random_draft(target), tmp_path)
    set_aside = DraftUpdates(options).set_aside(target, first)
    engine = build_engine(options, target, first, set_aside=set_aside)
    loop, trained = EngineLoop(engine), load_draft(zoo.trained_draft(FAMILY), target)
    swapper, request = DraftSwapper(engine, loop, options), make_request(target, chat_parts(1))
    try:
        allocated = []
        for _ in range(3):
            swapper.swap(trained, "trained")
            allocated.append(torch.cuda.memory_allocated())
        with pytest.raises(SetupError, match="restart the server with it"):
            swapper.swap(random_draft(target, windows=(None, None)), "larger")
        sequence = loop.submit(lambda: answer(engine, request)).result()
    finally:
        loop.close(10)
    assert sequence.error is None and not engine.head.failures
    assert allocated[2] - allocated[1] < 1 << 20


def test_the_loop_tells_when_its_engine_begins_and_ends_work(watch):
    watched, events = watch(), []
    loop, streams = watched.loop, [OutputStream() for _ in range(3)]
    loop.on_activity = lambda is_busy: events.append((is_busy, loop.steps_begun))
    request = make_request(watched.target, chat_parts(0), 3)
    loop.add([(stream, request) for stream in streams[:2]])
    while watched.engine.has_work or not events:
        loop.collect(streams[:2], None, 0)
    steps = loop.submit(lambda: loop.steps_begun).result()
    assert events == [(True, 0), (False, steps)]

    loop.add([(streams[2], replace(request, max_new_tokens=200))])
    loop.collect(streams[2:], steps, 0)
    loop.abort(streams[2:])
    loop.submit(lambda: None).result()
    assert [is_busy for is_busy, _ in events] == [True, False, True, False]


def test_files_that_are_only_touched_cause_no_swap(watch):
    watched = watch()
    (watched.folder / WEIGHTS).touch()
    assert watched.poll() == (0, 0)
    watched.copy_trained()
    assert watched.poll() == (1, 0)
    watched.copy_trained()
    assert watched.poll() == (1, 0)
