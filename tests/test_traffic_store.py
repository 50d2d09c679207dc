"""The store of traffic is private, stays within its bounds, and outlives kills and a full disk."""

import logging
import os
import shutil
import stat
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from tests.test_failed_writes import files_of_at_most
from tgi_eagle.core.errors import SetupError
from tgi_eagle.learn.recorder import TrafficRecorder
from tgi_eagle.learn.traffic import TrafficStore
from tgi_eagle.learn.traffic_files import list_samples, read_sample
from tgi_eagle.train.features import Features

DAY = 86_400
FEATURES = Features(
    tokens=torch.arange(20),
    rotary_positions=torch.arange(20).repeat(3, 1),
    answer_positions=torch.arange(12, 20),
    image_positions=torch.arange(0),
    image_embeddings=torch.empty(0, 0).bfloat16(),
    aux=torch.ones(20, 96).bfloat16(),
    final=torch.ones(20, 48).bfloat16(),
    subject="00000000000000ab",
)
SIZE = len(FEATURES.to_bytes())
HOLDS_THE_LOCK = """
import pathlib, sys
from tgi_eagle.learn.private_files import FolderLock
FolderLock(pathlib.Path(sys.argv[1])).hold()
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "learn" / "traffic"


@pytest.fixture
def restart(zoo, folder):
    """Opens the store, and closes the one before."""
    stores = []

    def open_store(target=None, aux=(1, 3), max_bytes=1 << 20, max_age=DAY):
        if stores:
            stores.pop().close()
        stores.append(TrafficStore(folder, target or zoo.target("llama"), aux, max_bytes, max_age))
        return stores[0]

    yield open_store
    for store in stores:
        store.close()


def add(store, *numbers):
    for number in numbers:
        store.add(FEATURES, key=f"{number:016x}")
    return store


def stored(folder):
    return [int(sample.key, 16) for sample in list_samples(folder)]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_samples_are_listed_in_order_and_survive_a_restart(restart, folder):
    counts = add(restart(), 7, 3, 7).counts
    assert counts == (2, 16, 2 * SIZE, 0)
    assert restart().counts == counts
    add(restart(), 3, 5)
    assert stored(folder) == [7, 3, 5]
    sample = list_samples(folder)[0]
    assert (sample.subject, sample.answer_tokens) == (FEATURES.subject, 8)
    assert torch.equal(read_sample(folder, sample).aux, FEATURES.aux)


def test_a_deleted_or_damaged_sample_reads_as_none(restart, folder):
    add(restart(), 1, 2, 3)
    samples = list_samples(folder)
    deleted, cut, flipped = (folder / sample.name for sample in samples)
    deleted.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x01")
    assert [read_sample(folder, sample) for sample in samples] == [None] * 3
    assert list_samples(folder / "gone") == []


@pytest.mark.parametrize("umask", [0o000, 0o277])
def test_all_is_private_whatever_the_umask(zoo, restart, folder, umask, monkeypatch):
    target, first_modes, fchmod = zoo.target("llama"), [], os.fchmod
    monkeypatch.setattr(
        os, "fchmod", lambda file, new: (first_modes.append(os.fstat(file)), fchmod(file, new))
    )
    usual = os.umask(umask)
    try:
        add(restart(target), 1)
    finally:
        os.umask(usual)
    assert mode(folder) == mode(folder.parent) == 0o700
    assert [mode(path) for path in folder.iterdir()] == [0o600] * 2
    assert [found.st_mode & 0o077 for found in first_modes] == [0, 0]


def test_an_open_folder_is_closed_and_the_users_own_is_left_alone(restart, folder):
    folder.mkdir(parents=True)
    for each in (folder, folder.parent):
        each.chmod(0o755)
    restart()
    assert (mode(folder), mode(folder.parent)) == (0o700, 0o755)


def test_a_folder_that_cannot_be_private_is_refused(zoo, restart, folder, tmp_path, monkeypatch):
    target = zoo.target("llama")
    folder.parent.touch()
    with pytest.raises(SetupError, match="traffic cannot be used: Not a directory"):
        restart()
    folder.parent.unlink()
    folder.parent.mkdir()
    (tmp_path / "elsewhere").mkdir()
    folder.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(SetupError, match="traffic is a symbolic link"):
        restart()
    assert not any((tmp_path / "elsewhere").iterdir())
    folder.unlink()
    folder.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(SetupError, match="traffic belongs to another user"):
        restart(target)


def test_the_oldest_go_first_also_at_start_up(restart, folder):
    store = add(restart(max_bytes=3 * SIZE), *range(5))
    assert stored(folder) == [2, 3, 4] and store.counts == (3, 24, 3 * SIZE, 0)
    add(store, 0)  # it is no longer a duplicate
    restart(max_bytes=2 * SIZE)
    assert stored(folder) == [4, 0]
    assert add(restart(max_bytes=SIZE - 1), 9).counts == (0, 0, 0, 1)


def test_old_samples_go_at_start_up_and_while_idle(zoo, restart, folder):
    add(restart(), 1, 2)
    os.utime(folder / list_samples(folder)[0].name, (0, time.time() - 2 * DAY))
    restart()
    assert stored(folder) == [2]
    store = add(restart(max_age=0.2), 3)
    with closing(TrafficRecorder(zoo.target("llama"), store)):
        give_up = time.monotonic() + 60
        while store.counts.stored_bytes and time.monotonic() < give_up:
            time.sleep(0.02)
    assert stored(folder) == [] and store.counts == (0, 0, 0, 0)


def test_only_our_own_files_are_deleted(restart, folder):
    add(restart(), 1)
    (ours,) = list_samples(folder)
    theirs = {"notes.txt", "0000000001.safetensors", ".notes.partial", f"{ours.name}.bak"}
    for name in (*theirs, f".{ours.name}.partial", ".manifest.json.partial"):
        (folder / name).write_bytes(b"left here")
    assert restart().counts.stored_bytes == SIZE
    restart(max_bytes=1)
    assert {path.name for path in folder.iterdir()} == theirs | {"manifest.json"}


@pytest.mark.parametrize("depth", [0, 1])
def test_the_folder_may_be_wiped_while_it_is_in_use(zoo, restart, folder, depth):
    store = add(restart(), 1, 2)
    shutil.rmtree([folder, folder.parent][depth])
    store.sweep()
    assert add(store, 1).counts == (1, 8, SIZE, 0)
    assert mode(folder) == mode(folder.parent) == 0o700
    with pytest.raises(SetupError, match="another server"):
        TrafficStore(folder, zoo.target("llama"), (1, 3), SIZE, DAY)
    assert restart().counts == store.counts


def test_failed_writes_are_dropped_logged_once_and_recovered_from(restart, folder, caplog):
    caplog.set_level(logging.INFO, "tgi_eagle.learn")
    store = add(restart(), 1)
    for number in (2, 3):
        with files_of_at_most(SIZE - 1):
            add(store, 8, 9)
        add(store, number)
    assert stored(folder) == [1, 2, 3] and len(list(folder.iterdir())) == 4
    assert store.counts == (3, 24, 3 * SIZE, 4)
    assert [message for message in caplog.messages if "Traffic" in message] == [
        f"Traffic is not being stored in {folder}: File too large",
        f"Traffic is stored in {folder} again",
    ]


def test_a_server_starts_on_a_full_disk(zoo, restart, folder):
    target = zoo.target("llama")
    with files_of_at_most(0):
        store = add(restart(target), 1)
    assert not any(folder.iterdir())
    assert add(store, 2).counts == (1, 8, SIZE, 1) and restart().counts.stored_answers == 1


def test_room_is_left_for_the_draft(restart, folder, monkeypatch):
    store = restart()
    disk = store.spare_bytes + 3 * SIZE + 10
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=disk - SIZE * len(stored(folder)))
    )
    add(store, *range(5))
    assert stored(folder) == [2, 3, 4]
    disk -= SIZE  # something else has taken it
    assert add(store, 5).counts.dropped_answers == 1 and stored(folder) == [2, 3, 4]


def test_another_models_traffic_and_captured_features_are_refused(zoo, restart, folder):
    add(restart(), 1)
    with pytest.raises(SetupError, match=r"traffic of \S+llama, whose .* of \S+gemma3; choose"):
        restart(zoo.target("gemma3"))
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"traffic"', '"a hash of rows"'))
    with pytest.raises(SetupError, match="holds captured features"):
        restart()
    manifest.write_text("{")
    with pytest.raises(SetupError, match=r"manifest\.json"):
        restart()
    assert stored(folder) == [1]


def test_other_layers_or_another_quantisation_start_afresh(zoo, restart, folder, caplog):
    add(restart(), 1)
    add(restart(zoo.target("llama", precision="int16")), 2)
    assert stored(folder) == [1, 2]
    add(restart(aux=(1, 2)), 3)
    assert stored(folder) == [3] and "aux_boundaries [1, 3], and that is now [1, 2]" in caplog.text
    int8 = zoo.target("llama", precision="int8")
    add(restart(int8, aux=(1, 2)), 4)
    assert stored(folder) == [4] and restart(int8, aux=(1, 2)).counts.stored_answers == 1
    (folder / "manifest.json").unlink()  # so nobody knows what made them
    assert restart().counts.stored_answers == 0


def test_a_second_shard_is_refused_until_the_first_is_killed(restart, folder):
    command = [sys.executable, "-c", HOLDS_THE_LOCK, folder.parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline()
        with pytest.raises(SetupError, match=r"another server is learning in \S+learn; give"):
            restart()
        assert not folder.exists()
        first.kill()
    assert add(restart(), 1).counts.stored_answers == 1
