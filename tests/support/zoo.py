"""Builds each tiny model, its oracle and its trained draft once, when first asked."""

import base64
import fcntl
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

from tests.support.checkpoints import (
    ALL_VISION_FAMILIES,
    MORE_TEXT_FAMILIES,
    chat_parts,
    edit_json,
    save_checkpoint,
)
from tests.support.oracle import Oracle
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import CaptureSettings, DraftShape, TrainSettings
from tgi_eagle.train.store import Dataset

TINY_CAPTURE = CaptureSettings(max_new_tokens=32)
# In float32, so that a draft does not depend on whether the processor has bfloat16.
TINY_TRAINING = TrainSettings(
    epochs=10, learning_rate=2e-2, batch_tokens=256, mixed_precision=False
)
# The options that choose each. The tiny checkpoints are stored in bfloat16, so that rounds nothing.
PRECISIONS = {"float32": {"dtype": "bfloat16"}, "int16": {}, "int8": {"quantize": "int8"}}


def data_uri(image):
    kind = "jpeg" if image.startswith(b"\xff\xd8") else "png"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def openai_messages(parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_uri(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def write_prompts(path, family, count):
    """Rows whose seeds start at 100, so that tests' own prompts are never among them."""
    images = 3 if family in ALL_VISION_FAMILIES else 1
    rows = [openai_messages(chat_parts(seed % images, seed)) for seed in range(100, 100 + count)]
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


class Zoo:
    """Several processes may share one `root`."""

    def __init__(self, root):
        self._root = root
        self._targets, self._oracles = {}, {}

    @contextmanager
    def _locked(self, name):
        """Yields the path of that name, which no other process is building meanwhile."""
        with (self._root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield self._root / name

    def folder(self, family):
        with self._locked(family) as folder:
            return folder if folder.exists() else save_checkpoint(folder, family)

    def folder_for_tgi(self, family):
        """The same model, with what TGI's router reads, and room for its counts of images."""
        with self._locked(f"{family}-for-tgi") as folder:
            if folder.exists():
                return folder
            shutil.copytree(self.folder(family), folder)
            template = (folder / "chat_template.jinja").read_text()
            edit_json(folder / "tokenizer_config.json", chat_template=template)
            config = json.loads((folder / "config.json").read_text())
            config.get("text_config", config)["max_position_embeddings"] = 8192
            if family == "qwen2_5_vl":
                config["vision_config"]["spatial_patch_size"] = 14
            edit_json(folder / "config.json", **config)
        return folder

    def target(self, family, backend="cpu", precision="float32"):
        key = family, backend, precision
        if key not in self._targets:
            options = ModelOptions(
                str(self.folder(family)), backend=backend, **PRECISIONS[precision]
            )
            self._targets[key] = open_target(options)
        return self._targets[key]

    def oracle(self, family):
        if family not in self._oracles:
            self._oracles[family] = Oracle(self.folder(family), family)
        return self._oracles[family]

    def trained_draft(self, family, **shape):
        name = "-".join([family, "draft", *(f"{k}={v}" for k, v in shape.items())])
        # A family's drafts share their prompts and features, so they are trained in turn.
        with self._locked(f"{family}-work") as work:
            out = self._root / name
            if not (out / "config.json").exists():
                work.mkdir(exist_ok=True)
                rows, training = 100, TINY_TRAINING
                if family in MORE_TEXT_FAMILIES:  # their drafts have only a floor to clear
                    rows, training = 60, replace(TINY_TRAINING, epochs=8)
                data = Dataset.survey(write_prompts(work / "rows.jsonl", family, rows), Skips())
                start = DraftShape(draft_vocab_size=240, **shape)
                run = Run(self.target(family), start, training, out, work)
                run.from_data(data, TINY_CAPTURE)
        return out
