"""Drafts on prompts with a video: their positions, and what training on such rows gives."""

import base64
import json
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import VIDEO_FAMILIES, picture
from tests.support.draft_case import CLOSE, Case
from tests.support.driving import answer, assert_same_answer, make_engine, make_request
from tests.support.video_chats import frame_list
from tests.support.video_oracle import VideoOracle
from tests.support.zoo import TINY_CAPTURE, TINY_TRAINING
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.store import Dataset


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_server_trainer_and_recomputation_agree(zoo, family):
    parts = [picture(0), frame_list(5, fps=0.2), "?"]  # Qwen2.5-VL's times outrun its tokens
    oracle = VideoOracle(zoo.folder(family), family)
    case = Case(zoo, family, parts, oracle=oracle, image_rows="vision")
    assert case.draft.config.mrope_section
    served = case.served()
    torch.testing.assert_close(served, case.trained(served), **CLOSE)
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)


def parts_for(seed):
    return [frame_list(2 + seed % 2, (48, 32), seed=seed), f"Tell {seed}"]


def row(seed):
    video, text = parts_for(seed)
    frames = ",".join(base64.b64encode(file).decode() for file in video.content)
    part = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": text}]}]}


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_a_draft_trained_on_videos_is_accepted_on_unseen_ones(zoo, tmp_path, family):
    target, rows, out = zoo.target(family), tmp_path / "rows.jsonl", tmp_path / "draft"
    rows.write_text("".join(json.dumps(row(seed)) + "\n" for seed in range(100, 140)))
    training = replace(TINY_TRAINING, epochs=8)
    run = Run(target, DraftShape(draft_vocab_size=240), training, out, tmp_path / "work")
    run.from_data(Dataset.survey(rows, Skips()), TINY_CAPTURE)

    engine = make_engine(target, create_drafter(load_draft(out, target), target), speculate=7)
    for seed in range(4):
        request = make_request(target, parts_for(seed), 32)
        assert_same_answer(answer(engine, request), answer(make_engine(target), request))
    assert engine.statistics.image_trees.tokens_per_step > 1.4
