"""Watches the folder that `--draft` names, and serves each new draft that appears there."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from tgi_eagle.core.errors import RankLostError, SetupError, one_line
from tgi_eagle.core.memory import available_memory
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import KEYWORDS, load_draft, locate_language_model
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.files import draft_files, hash_draft
from tgi_eagle.drafts.overrides import parse_overrides
from tgi_eagle.engine.builder import log_reading
from tgi_eagle.engine.engine import Engine
from tgi_eagle.loading.checkpoint import SETTINGS_FILES
from tgi_eagle.shard.draft_swapper import DraftSwapper

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_CLOSE_SECONDS = 5


class _FileVersion(NamedTuple):
    path: Path  # in the folder that a link leads to
    inode: int
    size: int
    changed_ns: int  # which, unlike the time of modification, `cp -p` cannot carry over


class DraftWatcher:
    """It polls, since notifications miss network mounts, and a link that is pointed elsewhere."""

    def __init__(self, options: ModelOptions) -> None:
        """Make it before the draft is first read, or it would miss a change during start-up."""
        self.on_swap: Callable[[Draft], None] | None = None
        self._name = str(options.draft)
        self._folder = Path(self._name).expanduser().absolute()
        self._overrides = parse_overrides(options.draft_override)
        self._seen = self._tried = self._versions()
        self._content = ""  # the hash of the last draft that was taken from there
        with suppress(OSError):  # loading it will name the cause
            self._content = hash_draft(self._folder)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    @classmethod
    def if_local(cls, options: ModelOptions) -> Self | None:
        """`options` are as the user gave them, before a Hub id has become a folder."""
        if not options.draft or options.draft in KEYWORDS or options.speculate == 0:
            return None
        folder = Path(options.draft).expanduser()
        if options.learn is not None and folder.resolve() == Path(options.learn).resolve():
            return None  # the learner swaps in what it puts there
        return cls(options) if options.draft_name is None and folder.is_dir() else None

    def start(self, engine: Engine, swapper: DraftSwapper) -> None:
        def watch() -> None:
            with suppress(RankLostError):  # which ends the shard
                while not self._closed.wait(_POLL_SECONDS):
                    self.poll(engine, swapper)

        self._thread = threading.Thread(target=watch, name="draft watcher", daemon=True)
        self._thread.start()
        logger.info("Watching %s for a new draft", self._name)

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(_CLOSE_SECONDS)

    def poll(self, engine: Engine, swapper: DraftSwapper) -> None:
        """Tries each version of the files once, when it is the same as at the last poll."""
        versions = self._versions()
        is_settled, self._seen = versions == self._seen, versions
        if not is_settled or versions == self._tried:
            return
        try:
            with self._copied(versions) as copies:
                if self._versions() != versions:
                    return
                if (content := hash_draft(copies)) != self._content:  # not only touched
                    kind = self._swap(copies, engine, swapper)
                    self._content = content
                    logger.info("Swapped in the draft in %s: %s", self._name, kind)
        except RankLostError:
            raise
        except Exception as error:  # a damaged file can raise nearly anything
            if self._versions() != versions:
                return  # its writer had only paused
            engine.statistics.draft_refusals += 1
            logger.warning(
                "Refused the draft in %s, so the old one stays: %s", self._name, one_line(error)
            )
        self._tried = versions

    def _versions(self) -> list[_FileVersion]:
        versions = []
        with suppress(OSError, RuntimeError):  # the second is for a loop of links
            for path in draft_files(self._folder.resolve()):
                status = path.stat()
                versions.append(
                    _FileVersion(path, status.st_ino, status.st_size, status.st_ctime_ns)
                )
        return versions

    @contextmanager
    def _copied(self, versions: list[_FileVersion]) -> Iterator[Path]:
        """Weights are mapped as they are read, so a writer that cut them short would kill us."""
        if not self._folder.is_dir():
            raise SetupError("the folder is gone")
        _check_size(versions)
        paths = {version.path for version in versions}
        for folder in {path.parent for path in paths}:  # a language model needs its tokenizer
            paths.update(path for files in SETTINGS_FILES for path in folder.glob(files))
        with tempfile.TemporaryDirectory(prefix="tgi-eagle-draft-") as copies:
            for path in filter(Path.is_file, paths):
                shutil.copyfile(path, Path(copies, path.name))
            try:
                yield Path(copies)
            except SetupError as error:
                raise SetupError(str(error).replace(copies, self._name)) from error

    def _swap(self, folder: Path, engine: Engine, swapper: DraftSwapper) -> str:
        """Returns its kind."""
        if locate_language_model(str(folder)):
            swapper.swap_small_model(folder, self._name)
            return "a language model"
        draft = load_draft(folder, engine.target, self._overrides)
        swapper.swap(draft, self._name)
        log_reading(draft, engine.target, folder, self._name)
        if self.on_swap is not None:
            self.on_swap(draft)
        return draft.config.kind


def _check_size(versions: Iterable[_FileVersion]) -> None:
    size, available = sum(each.size for each in versions), available_memory()
    if 2 * size > available:  # as it is read, and as it is served
        raise SetupError(
            f"its files have {size / 1e9:.1f} GB, and reading them takes twice that, but "
            f"{available / 1e9:.1f} GB of memory are free"
        )
