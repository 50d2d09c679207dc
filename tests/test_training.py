import json
import shutil
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import chat_parts, picture
from tests.support.zoo import TINY_TRAINING, openai_messages, write_prompts
from tgi_eagle.backends import create_backend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.shims.target import load_target
from tgi_eagle.train import corpus, run
from tgi_eagle.train.capture import Capturer
from tgi_eagle.train.data import read_rows
from tgi_eagle.train.features import Features
from tgi_eagle.train.muon import Muon
from tgi_eagle.train.workspace import Workspace

QUICK = replace(TINY_TRAINING, epochs=2, max_new_tokens=16, batch_tokens=64)
HELLO = json.dumps({"messages": [{"role": "user", "content": "héllo"}]}, ensure_ascii=False)


def rows_from(tmp_path, content):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(path)


def train_into(zoo, out, rows, settings=QUICK, **options):
    return run.train(zoo.target("llama"), rows, out, Workspace(out / "work"), settings, **options)


@pytest.fixture
def rows(tmp_path):
    return read_rows(write_prompts(tmp_path / "prompts.jsonl", "llama", 50))


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_captured_features_are_those_of_transformers(zoo, tmp_path, family):
    parts = chat_parts(2)
    (row,) = rows_from(tmp_path, json.dumps({"messages": openai_messages(parts)}))
    ((_, captured),) = Capturer(zoo.target(family), (1, 3), 12).answer([(0, row)])
    captured.save(tmp_path / "features")
    features = Features.load(tmp_path / "features")

    answer = features.tokens[features.prompt_length :].tolist()
    assert answer == zoo.oracle(family).greedy(parts, 10)
    expected = zoo.oracle(family).run(parts, answer)
    assert torch.equal(features.rotary_positions, expected.positions)
    for ours, theirs in (
        (features.aux, torch.cat([expected.boundaries[1], expected.boundaries[3]], dim=1)),
        (features.final, expected.final[features.prompt_length :]),
        (features.image_embeddings, expected.boundaries[0][features.image_positions]),
    ):
        torch.testing.assert_close(ours.float(), theirs, atol=1e-4, rtol=2**-7)  # bfloat16


@pytest.mark.parametrize("phase", ["Answering", "Learning"])
def test_an_interrupted_run_resumes_to_the_same_draft(zoo, rows, tmp_path, monkeypatch, phase):
    monkeypatch.setattr(run, "_CHECKPOINT_SECONDS", 0)
    train_into(zoo, tmp_path / "whole", rows)

    def interrupt(current, done, remark):
        if current == phase and done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_into(zoo, tmp_path / "resumed", rows, progress=interrupt)
    seen = []
    train_into(zoo, tmp_path / "resumed", rows, progress=lambda *report: seen.append(report[:2]))
    assert seen[0][0] == phase
    assert seen[0][1] > 0.5
    drafts = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed")]
    torch.testing.assert_close(*drafts, atol=0, rtol=0)


def test_learning_resumes_on_the_rows_that_a_time_limit_left_it(zoo, rows, tmp_path, monkeypatch):
    def interrupt(phase, done, remark):
        if phase == "Learning" and done > 0.5:
            raise KeyboardInterrupt

    monkeypatch.setattr(run, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(run, "_CAPTURE_SHARE", 0)
    options = {"settings": replace(QUICK, epochs=8), "deadline": time.monotonic() + 1e6}
    with pytest.raises(KeyboardInterrupt):
        train_into(zoo, tmp_path, rows, progress=interrupt, **options)
    monkeypatch.setattr(run, "_CAPTURE_SHARE", 0.4)
    seen = []
    train_into(zoo, tmp_path, rows, progress=lambda *report: seen.append(report[:2]), **options)
    assert seen == [("Learning", updates / 8) for updates in (5, 6, 7, 8)]


def test_a_run_that_is_out_of_time_still_leaves_a_draft(zoo, rows, tmp_path):
    report = train_into(zoo, tmp_path, rows, deadline=time.monotonic())
    assert (report.answers, report.updates) == (1, 1)
    assert load_draft(tmp_path, zoo.target("llama")).config.draft_vocab_size == 240


def test_features_of_other_settings_are_not_reused(zoo, rows, tmp_path):
    short = train_into(zoo, tmp_path, rows[:5], replace(QUICK, max_new_tokens=5))
    assert train_into(zoo, tmp_path, rows[:5]).answer_tokens > short.answer_tokens


def test_a_changed_chat_template_changes_the_targets_fingerprint(zoo, tmp_path):
    folder = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    target = load_target(str(folder), create_backend())
    assert target.fingerprint() == zoo.target("llama").fingerprint()
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert target.fingerprint() != zoo.target("llama").fingerprint()


def test_a_run_with_nothing_to_learn_from_stops(zoo, rows, tmp_path):
    with pytest.raises(SetupError, match="nothing to learn"):
        train_into(zoo, tmp_path, rows[:3], replace(QUICK, max_new_tokens=2))


def test_a_run_that_diverges_stops_and_writes_no_draft(zoo, rows, tmp_path):
    with pytest.raises(SetupError, match="lower --learning-rate"):
        train_into(zoo, tmp_path, rows, replace(QUICK, learning_rate=1e20))
    assert not (tmp_path / "config.json").exists()


def test_a_row_that_the_target_refuses_is_reported_with_its_line(zoo, tmp_path):
    with_image = json.dumps({"messages": openai_messages([picture(0)])})
    with pytest.raises(SetupError, match=r"rows.jsonl:2: .*text only"):
        train_into(zoo, tmp_path, rows_from(tmp_path, f"{HELLO}\n{with_image}"))


def test_validation_holds_out_whole_pictures(tmp_path):
    rows = [openai_messages([picture(n % 40), f"question {n}"]) for n in range(120)]
    parsed = rows_from(tmp_path, "\n".join(json.dumps({"messages": row}) for row in rows))
    samples = [corpus.Sample(tmp_path, row.digests()[1], [n % 40]) for n, row in enumerate(parsed)]
    training, validation = ({s.answer[0] for s in part} for part in corpus.split(samples))
    assert (len(training), len(validation)) == (38, 2)


def test_muon_follows_pytorchs():
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(24, 16, requires_grad=True) for _ in range(2))
    optimisers = [
        Muon([ours], lr=0.1, weight_decay=0.1),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = torch.randn(24, 16)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # theirs works in bfloat16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rows_as_editors_save_them(tmp_path, encoding):
    rows = rows_from(tmp_path, f"\r\n{HELLO}\r\n  \r\n{HELLO}".encode(encoding))
    assert [row.messages[0].parts for row in rows] == [["héllo"]] * 2
    assert rows[1].location.endswith("rows.jsonl:4")


def test_a_given_answer_is_left_for_the_target_to_write(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": "x"} for role in roles]
    (row,) = rows_from(tmp_path, json.dumps({"messages": messages}))
    assert [message.role for message in row.messages] == roles[:-1]


def image_row(url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return json.dumps({"messages": [{"role": "user", "content": [part]}]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "one JSON object a line"),
        ('{"prompt": "x"}', '"messages" list'),
        ('{"messages": [{"role": "assistant", "content": "x"}]}', "role user"),
        ('{"messages": [{"role": "user"}]}', '"content"'),
        ('{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', "content part"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "surrogate"),
        (image_row("gone.png"), "gone.png does not exist"),
        (image_row("data:image/png;base64,%%"), "base64"),
        (image_row("https://example.com/a.png"), "files or data URIs"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(tmp_path, line, message):
    with pytest.raises(SetupError, match=f"rows.jsonl:2: .*{message}"):
        rows_from(tmp_path, f"{HELLO}\n{line}\n")
