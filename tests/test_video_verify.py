"""`verify` on the families that take videos, and that only its videos need torchvision."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.checkpoints import VIDEO_FAMILIES, picture
from tests.support.video_chats import frame_list
from tests.support.videos import clip
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.video import Video
from tgi_eagle.verify.verifier import Verifier

WITHOUT_TORCHVISION = """
import sys
sys.modules["torchvision"] = None

from tests.support.checkpoints import picture
from tests.support.video_chats import frame_list
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.chat import Message
from tgi_eagle.verify.baseline import Baseline

for folder in sys.argv[1:]:
    inputs = open_target(ModelOptions(folder, backend="cpu")).input_processor
    assert inputs.encode_chat([Message("user", [frame_list(2)])]).images
    chat = [Message("user", [picture(0), "?"])]
    expected = Baseline(ModelOptions(folder)).inputs(chat)["input_ids"][0].tolist()
    assert inputs.encode_chat(chat).tokens == expected
"""


def row(*parts):
    return SimpleNamespace(location="a row", read_question=lambda: [Message("user", list(parts))])


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_verify_passes_with_pictures_and_videos(zoo, capsys, family):
    flags = {"video_fps": 1.5, "video_max_frames": 4, "max_image_edge": 64}
    options = ModelOptions(str(zoo.folder(family)), dtype="bfloat16", speculate=0, **flags)
    rows = [
        row(picture(0), "?"),
        row(Video(clip(0, frames=20)), picture(1), frame_list(2, (40, 50)), "?"),
    ]
    verifier = Verifier(options, max_new_tokens=6)
    assert verifier.check_answers(rows)
    assert "2 identical" in capsys.readouterr().out
    assert verifier._divergence.rms_error < 1e-4


def test_serving_videos_and_verifying_pictures_need_no_torchvision(zoo):
    folders = [str(zoo.folder(family)) for family in VIDEO_FAMILIES]
    command = [sys.executable, "-c", WITHOUT_TORCHVISION, *folders]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
