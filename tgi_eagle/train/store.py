"""A folder of feature files, with a manifest that says what made them."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import make_writable_folder, write_atomically
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.inputs.dataset.rows import Row, Skips, digest, stream_rows
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.target import Target
from tgi_eagle.train.budget import Budget, LearningCost
from tgi_eagle.train.capture import Capturer, Task
from tgi_eagle.train.engines import Speculation
from tgi_eagle.train.features import FORMAT, FORMAT_VERSION
from tgi_eagle.train.forecast import Forecast
from tgi_eagle.train.settings import (
    MOST_ANSWERS_PER_PROMPT,
    CaptureSettings,
    Progress,
    Tell,
    tell_nobody,
)

MANIFEST = "manifest.json"

UNQUANTISED = ("float32", "bfloat16", "float16", "int16")  # precisions that share their features


@dataclass(frozen=True)
class Dataset:
    """A file of chats that has been read through once."""

    path: Path
    image_dir: Path | None
    rows: int
    answered_rows: int
    content: str  # a hash of its rows, pictures and videos
    skips: Skips
    has_videos: bool

    is_starter: ClassVar[bool] = False  # whether we chose its prompts

    @classmethod
    def survey(cls, path: Path, skips: Skips, image_dir: Path | None = None) -> "Dataset":
        return cls._of_rows(stream_rows(path, skips, image_dir), path, skips, image_dir)

    def for_target(self, target: Target) -> "Dataset":
        """Skips the rows with a video, if the target takes none."""
        if target.input_processor.takes_videos or not self.has_videos:
            return self
        for row in self:
            if row.has_video:
                self.skips.note(row.location, "with video", "video is not supported by this model")
        others = (row for row in self if not row.has_video)
        return self._of_rows(others, self.path, self.skips, self.image_dir)

    @classmethod
    def _of_rows(
        cls, stream: Iterable[Row], path: Path, skips: Skips, image_dir: Path | None
    ) -> "Dataset":
        content = hashlib.sha256()
        rows = answered = 0
        has_videos = False
        for row in stream:
            content.update(row.digests()[0].encode())
            rows += 1
            has_videos |= row.has_video
            if row.has_answer:
                answered += 1
        if not rows:
            reasons = f": {skips}" if skips.counts else ""
            raise SetupError(f"{path}: the file has no usable rows{reasons}")
        return cls(path, image_dir, rows, answered, content.hexdigest(), skips, has_videos)

    def shrinks_pictures(self, target: Target) -> bool:
        return self.is_starter and target.vision is not None and target.max_image_edge is None

    def __iter__(self) -> Iterator[Row]:
        rows = stream_rows(self.path, Skips(quiet=True), self.image_dir)
        return (row for row in rows if self.has_videos or not row.has_video)


def capture_manifest(target: Target, data: Dataset, settings: CaptureSettings) -> dict[str, Any]:
    """The manifest. Equal ones give equal files."""
    # Folders and checkpoints are named by its hash, and float16 runs hash their rounded weights.
    is_float16 = target.dtype == "float16"
    fingerprint = target.hash_rows(torch.float16) if is_float16 else target.fingerprint
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "target_model_id": target.model_id,
        "target_fingerprint": fingerprint,
        "chat_template": digest(target.input_processor.template.source),
        "max_image_edge": target.max_image_edge,
        "data": data.content,
        **asdict(settings),
        "aux_boundaries": list(settings.aux_layer_ids(target.spec)),
    }
    # These only where they apply, so that other folders keep their names.
    if target.precision.name not in UNQUANTISED:
        manifest["quantize"] = target.precision.name
    if data.has_videos and (videos := target.input_processor.videos):
        manifest |= {"video_fps": videos.fps, "video_max_frames": videos.max_frames}
    return manifest


def feature_name(number: int) -> str:
    return f"{number:010d}.safetensors"


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = Checkpoint(folder).read_json(MANIFEST)
    if (manifest.get("format"), manifest.get("format_version")) != (FORMAT, FORMAT_VERSION):
        raise SetupError(f"{folder / MANIFEST}: this release reads {FORMAT} {FORMAT_VERSION} only")
    return manifest


def capture_into(
    folder: Path,
    target: Target,
    data: Dataset,
    settings: CaptureSettings,
    replicas: ProcessGroup,
    progress: Progress,
    deadline: Deadline = NEVER,
    *,
    learning: LearningCost | None = None,
    speculation: Speculation | None = None,
    tell: Tell = tell_nobody,
    is_new_draft: bool = True,
    spare_bytes: int = 0,
) -> None:
    """Writes the files that the folder lacks. Each copy of the target takes a share.

    It leaves time to learn from them before the deadline. With `spare_bytes`, it ends early to
    leave that much of the disk.
    """
    manifest = capture_manifest(target, data, settings)
    share_folder(folder, replicas)
    conflict = _claim(folder, manifest) if replicas.rank == 0 else None
    if conflict := replicas.broadcast_object(conflict):
        raise SetupError(f"{folder} {conflict}; choose another folder")
    kept = 0 if settings.regenerate else data.answered_rows
    total = kept + (data.rows - kept) * settings.answers_per_prompt
    earlier = min(total, sum(1 for _ in folder.glob("*.safetensors")))

    def path(number: int) -> Path:
        return folder / feature_name(number)

    def tasks() -> Iterator[Task]:
        for take in range(settings.answers_per_prompt):
            for index, row in enumerate(data):
                number = index * MOST_ANSWERS_PER_PROMPT + take
                if (take and settings.keeps_answer(row)) or path(number).exists():
                    continue
                if spare_bytes and forecast.would_fill_disk(spare_bytes):
                    tell(f"The disk of {folder} is nearly full, so the answers end here.")
                    return
                # By subject, so that only one copy of the vision tower meets each picture.
                _, subject = row.digests()
                if int(subject, 16) % replicas.size == replicas.rank:
                    yield Task(number, row, subject, index + take, data.shrinks_pictures(target))

    replicas.all_gather_object(None)  # so that no rank counts another's new files
    skips = Skips(data.skips.strict)
    capturer = Capturer(target, settings, skips, speculation)
    budget = Budget(deadline, learning)
    forecast = Forecast(folder, budget, total, earlier, replicas.size, progress, tell, is_new_draft)
    if earlier < total:
        forecast.show()
    for task, features in capturer.capture(tasks(), budget, forecast.show):
        features.save(path(task.number))
        forecast.count(len(features.answer_positions), path(task.number))
    for counts in replicas.all_gather_object(skips.counts):
        data.skips.counts.update(counts)


def share_folder(folder: Path, replicas: ProcessGroup) -> None:
    """Makes the folder, and checks that all ranks see the same one."""
    mark = folder / replicas.broadcast_object(f".{secrets.token_hex(8)}")
    if replicas.rank == 0:
        make_writable_folder(folder)
        mark.touch()
    replicas.broadcast_object(None)
    is_shared = all(replicas.all_gather_object(mark.exists()))
    if replicas.rank == 0:
        mark.unlink()
    if not is_shared:
        raise SetupError(f"{folder} must be on a file system that every machine shares")


def _claim(folder: Path, manifest: dict[str, Any]) -> str | None:
    """Returns what stands in the way, if anything does."""
    if not (folder / MANIFEST).exists():
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            return "is not empty"
        write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2).encode())
    found = read_manifest(folder)
    differing = [
        name for name in manifest | {"quantize": None} if found.get(name) != manifest.get(name)
    ]
    differing = [name for name in differing if name != "target_model_id"]
    return f"holds features made with other {differing[0]}" if differing else None
