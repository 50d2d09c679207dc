import errno
import gzip
import json
import shutil
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import chat_parts, picture
from tests.support.zoo import TINY_CAPTURE, TINY_TRAINING, openai_messages, write_prompts
from tgi_eagle.core.deadline import Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train import budget, loop, run
from tgi_eagle.train.corpus import Corpus, FeatureFiles
from tgi_eagle.train.evaluator import Evaluator
from tgi_eagle.train.losses import acceptance
from tgi_eagle.train.muon import Muon
from tgi_eagle.train.settings import DraftShape, no_progress
from tgi_eagle.train.store import Dataset, capture_into, capture_manifest

QUICK = replace(TINY_TRAINING, epochs=2, batch_tokens=64)
SHORT = replace(TINY_CAPTURE, max_new_tokens=16)
SHAPE = DraftShape(draft_vocab_size=240)


def dataset(tmp_path, chats, strict=False):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    return Dataset.survey(path, Skips(strict))


def prompts(tmp_path, family="llama", count=50):
    return Dataset.survey(write_prompts(tmp_path / "prompts.jsonl", family, count), Skips())


def captured(target, data, folder, settings=SHORT):
    capture_into(folder, target, data, settings, SINGLE_PROCESS, no_progress)
    return FeatureFiles.find(folder, target)


def a_run(target, out, settings=QUICK, start=SHAPE, **options):
    return run.Run(target, start, settings, out, out / "work", **options)


def losses_of(train):
    remarks = []
    train(lambda phase, done, remark: phase == "Learning" and remarks.append(remark))
    return [float(remark.split()[1].rstrip(",")) for remark in remarks]


def interrupting(phase):
    def interrupt(current, done, remark):
        if current == phase and done > 0.5:
            raise KeyboardInterrupt

    return interrupt


@pytest.fixture
def llama(zoo):
    return zoo.target("llama")


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_captured_features_are_those_of_transformers(zoo, tmp_path, family):
    parts, settings = chat_parts(2), replace(SHORT, max_new_tokens=12, aux_boundaries=(1, 3))
    data = dataset(tmp_path, [openai_messages(parts)])
    features = captured(zoo.target(family), data, tmp_path / "features", settings)[0]

    answer = features.tokens[features.answer_positions].tolist()
    assert answer == zoo.oracle(family).greedy(parts, 10)
    expected = zoo.oracle(family).run(parts, answer)
    assert torch.equal(features.rotary_positions, expected.positions)
    for ours, theirs in (
        (features.aux, torch.cat([expected.residuals[1], expected.residuals[3]], dim=1)),
        (features.final, expected.final),
        (features.image_embeddings, expected.residuals[0][features.image_positions]),
    ):
        torch.testing.assert_close(ours.float(), theirs, atol=1e-4, rtol=2**-7)  # bfloat16


def test_given_answers_are_learnt_from_in_every_turn_unless_regenerated(zoo, llama, tmp_path):
    said = [("user", "Hi"), ("assistant", "first"), ("user", "More"), ("assistant", "second")]
    chat = [{"role": role, "content": text} for role, text in said]
    (model := shutil.copytree(zoo.folder("llama"), tmp_path / "model")).joinpath(
        "chat_template.jinja"
    ).write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    target = open_target(ModelOptions(str(model), backend="cpu", dtype="float32"))
    data = dataset(tmp_path, [chat])
    features = captured(target, data, tmp_path / "given")[0]
    assert (
        llama.tokenizer.decode(features.tokens[features.answer_positions])
        == "first<eos>second<eos>"
    )
    with torch.no_grad():
        expected = zoo.oracle("llama").model.model(features.tokens[None]).last_hidden_state[0]
    torch.testing.assert_close(features.final.float(), expected, atol=1e-4, rtol=2**-7)
    assert a_run(target, tmp_path / "draft").from_data(data, SHORT).answer_tokens == 13

    anew = captured(target, data, tmp_path / "anew", replace(SHORT, regenerate=True))[0]
    question = llama.tokenizer.decode(anew.tokens[: anew.question_length])
    assert question == "user:Hi<eos>assistant:first<eos>user:More<eos>assistant:"
    assert capture_manifest(target, data, SHORT) != capture_manifest(llama, data, SHORT)


def test_an_answer_is_learnt_from_if_a_later_turn_changes_how_it_is_written(zoo, tmp_path):
    said = [("user", "Hi"), ("assistant", "first"), ("user", "More"), ("assistant", "second")]
    model = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text(  # as in Qwen3's, only the last has a thought
        "{% for m in messages %}{{ m.role }}:"
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
        "{{ m.content }}<eos>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    target = open_target(ModelOptions(str(model), backend="cpu", dtype="float32"))
    data = dataset(tmp_path, [[{"role": role, "content": text} for role, text in said]])
    features = captured(target, data, tmp_path / "given")[0]
    learnt = target.tokenizer.decode(features.tokens[features.answer_positions])
    assert learnt == "first<eos><think></think>second<eos>"


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen2_5_vl"])
def test_offline_and_online_training_agree_on_the_loss(zoo, tmp_path, family):
    target, data = zoo.target(family), prompts(tmp_path, family, 60)
    captured(target, data, tmp_path / "features")
    offline = losses_of(
        lambda show: a_run(target, tmp_path / "a", progress=show).from_features(
            tmp_path / "features"
        )
    )
    online = losses_of(
        lambda show: a_run(target, tmp_path / "b", progress=show).from_data(
            data, replace(SHORT, keep_states=False)
        )
    )
    assert online == pytest.approx(offline, abs=5e-3)  # stored image rows are rounded
    assert offline[-1] < offline[0] - 0.3
    sizes = [
        sum(p.stat().st_size for p in tmp_path.glob(f"{f}/0*")) for f in ("features", "b/work/*")
    ]
    assert sizes[1] < sizes[0] / 4


@pytest.mark.parametrize("name", ["{}.ckpt", "rows/{}.ckpt.gz", "{}.pt", "hs_{}.safetensors"])
def test_other_trainers_features_are_read_and_their_layers_found(zoo, llama, tmp_path, name):
    oracle = zoo.oracle("llama")
    for seed in range(4):
        parts = chat_parts(0, seed)
        answer, prompt = oracle.greedy(parts, 12), oracle.inputs(parts)["input_ids"][0]
        states, tokens = oracle.run(parts, answer), torch.cat([prompt, torch.tensor(answer)])
        taps, mask = (
            [states.residuals[b] for b in (1, 3, 2)],
            torch.arange(len(tokens)) >= len(prompt),
        )
        path, aux = tmp_path / name.format(seed), torch.cat(taps, dim=1).bfloat16()
        path.parent.mkdir(exist_ok=True)
        text = {"input_ids": tokens, "loss_mask": mask.long()}
        if ".ckpt" in name:
            with (gzip.open if name.endswith("gz") else open)(path, "wb") as file:
                torch.save(
                    text | {"aux_hidden_state": aux[None], "hidden_state": states.final[None]}, file
                )
        elif ".pt" in name:
            torch.save(
                text
                | {"aux_hidden_states": aux, "hidden_states": states.final, "conversation_id": "a"},
                path,
            )
        else:
            stacked = torch.stack([*taps, states.residuals[-1]], dim=1)
            save_file({"token_ids": tokens, "hidden_states": stacked}, path)

    files = FeatureFiles.find(tmp_path, llama)
    assert files.aux_layer_ids == (1, 3, 2)
    torch.testing.assert_close(files[3].final.float(), states.final, atol=1e-4, rtol=2**-7)
    assert files[3].answer_positions[0] == (1 if "hs_" in name else len(prompt))
    out = tmp_path.parent / f"{tmp_path.name}-draft"
    assert a_run(llama, out).from_features(tmp_path).held_out_prompts == 1
    assert load_draft(out, llama).config.aux_boundaries == (1, 3, 2)
    with pytest.raises(SetupError, match="aux states are not those of"):
        FeatureFiles.find(tmp_path, zoo.target("gemma3"))


def test_a_folder_of_features_is_never_mixed_or_misused(zoo, llama, tmp_path):
    data = prompts(tmp_path, count=3)
    captured(llama, data, tmp_path / "features")
    with pytest.raises(SetupError, match="made with other max_new_tokens"):
        captured(llama, data, tmp_path / "features", TINY_CAPTURE)
    with pytest.raises(SetupError, match="is not empty"):
        captured(llama, data, tmp_path)
    with pytest.raises(SetupError, match="whose weights are not those of"):
        FeatureFiles.find(tmp_path / "features", zoo.target("gemma3"))


@pytest.mark.parametrize("phase", ["Capturing", "Learning"])
def test_an_interrupted_run_resumes_to_the_same_draft(llama, tmp_path, monkeypatch, phase):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    data, settings = prompts(tmp_path), replace(QUICK, mix_hidden_states=0.3)
    a_run(llama, tmp_path / "whole", settings).from_data(data, SHORT)
    with pytest.raises(KeyboardInterrupt):
        a_run(llama, tmp_path / "resumed", settings, progress=interrupting(phase)).from_data(
            data, SHORT
        )
    seen = []
    a_run(
        llama, tmp_path / "resumed", settings, progress=lambda *report: seen.append(report[:2])
    ).from_data(data, SHORT)
    seen = [report for report in seen if report[0] != "Preparing"]
    assert seen[0][0] == phase
    assert seen[0][1] > 0.5
    drafts = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed")]
    torch.testing.assert_close(*drafts, atol=0, rtol=0)


def test_a_full_disk_leaves_the_last_checkpoint_whole(llama, tmp_path, monkeypatch):
    def fill_disk(phase, done, remark):
        def fail(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        if phase == "Learning" and done > 0.55:
            patch.setattr("os.fsync", fail)

    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    data = prompts(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="No space left"):
        a_run(llama, tmp_path / "draft", progress=fill_disk).from_data(data, SHORT)
    assert a_run(llama, tmp_path / "draft").from_data(data, SHORT) == a_run(
        llama, tmp_path / "whole"
    ).from_data(data, SHORT)


def test_learning_resumes_on_the_rows_that_a_time_limit_left_it(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(budget, "_MOST_SHARE", 0)
    monkeypatch.setattr(budget, "_GRACE_SHARE", 0)
    data, options = prompts(tmp_path), {"deadline": Deadline(time.monotonic() + 1e6)}
    with pytest.raises(KeyboardInterrupt):
        a_run(
            llama, tmp_path, replace(QUICK, epochs=8), progress=interrupting("Learning"), **options
        ).from_data(data, SHORT)
    captured(llama, data, next(tmp_path.glob("work/features-*")))  # as another run might
    report = a_run(llama, tmp_path, replace(QUICK, epochs=8), **options).from_data(data, SHORT)
    assert (report.answer_tokens, report.updates) == (report.answers, 8)


def test_a_run_that_is_out_of_time_still_leaves_a_draft(llama, tmp_path):
    report = a_run(llama, tmp_path, deadline=Deadline(0)).from_data(prompts(tmp_path), SHORT)
    assert (report.updates, report.held_out_prompts) == (1, 0)
    assert load_draft(tmp_path, llama).config.draft_vocab_size == 240


def test_the_best_checkpoint_is_kept_not_the_last(llama, tmp_path, monkeypatch):
    scores, judged = iter([1.2, 1.9, 1.5, 1.6]), []
    monkeypatch.setattr(
        Evaluator, "tokens_per_step", lambda _, draft, nodes: judged.append(draft) or next(scores)
    )
    assert a_run(llama, tmp_path).from_data(prompts(tmp_path), SHORT).tokens_per_step == 1.9
    torch.testing.assert_close(
        load_draft(tmp_path, llama).tensors, judged[1].tensors, atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"loss": "acceptance", "unroll_steps": 5, "loss_decay": 0.5}, {}),
        ({"mix_hidden_states": 0.5, "mixed_precision": True}, {"eagle31_norms": False}),
        ({"train_head": True, "unroll_steps": 1}, {"layers": 2}),
    ],
    ids=str,
)
def test_each_way_of_learning_learns(llama, tmp_path, settings, shape):
    training = a_run(
        llama, tmp_path, replace(TINY_TRAINING, epochs=5, **settings), replace(SHAPE, **shape)
    )
    assert training.from_data(prompts(tmp_path, count=100), TINY_CAPTURE).tokens_per_step > 1.5
    assert ("lm_head.weight" in load_draft(tmp_path, llama).tensors) == ("train_head" in settings)


def test_a_warm_start_goes_on_from_a_foreign_draft(zoo, llama, tmp_path):
    export_draft(
        load_draft(zoo.trained_draft("llama"), llama), llama, "specforge", tmp_path / "published"
    )
    published, data = load_draft(tmp_path / "published", llama), prompts(tmp_path)
    gentle = replace(QUICK, learning_rate=1e-3)
    warm = losses_of(
        lambda show: a_run(llama, tmp_path / "warm", gentle, published, progress=show).from_data(
            data, SHORT
        )
    )
    cold = losses_of(
        lambda show: a_run(llama, tmp_path / "cold", gentle, progress=show).from_data(data, SHORT)
    )
    assert warm[0] < cold[-1] - 0.5
    trained = load_draft(tmp_path / "warm", llama)
    assert torch.equal(trained.tensors["lm_head.weight"], published.tensors["lm_head.weight"])
    assert not torch.equal(trained.tensors["fc.weight"], published.tensors["fc.weight"])


def test_more_answers_a_prompt_differ(llama, tmp_path):
    files = captured(
        llama,
        prompts(tmp_path, count=2),
        tmp_path / "features",
        replace(SHORT, answers_per_prompt=3),
    )
    assert len({tuple(files[index].tokens.tolist()) for index in range(6)}) == 6


def test_rows_that_the_target_refuses_are_counted_and_nothing_to_learn_stops(
    llama, tmp_path, caplog
):
    chats = [openai_messages([picture(0)]), openai_messages(["x" * 600]), openai_messages(["Hi"])]
    with pytest.raises(SetupError, match=r"nothing to learn.* 2 refused by the target, 1 with too"):
        a_run(llama, tmp_path).from_data(dataset(tmp_path, chats), replace(SHORT, max_new_tokens=2))
    assert "rows.jsonl:1: this model takes text only" in caplog.text
    with pytest.raises(SetupError, match=r"rows.jsonl:1: .*text only"):
        a_run(llama, tmp_path).from_data(dataset(tmp_path, chats, strict=True), SHORT)


def test_a_run_that_diverges_stops_and_writes_no_draft(llama, tmp_path):
    with pytest.raises(SetupError, match="lower --learning-rate"):
        a_run(llama, tmp_path, replace(QUICK, learning_rate=1e20)).from_data(
            prompts(tmp_path), SHORT
        )
    assert not (tmp_path / "config.json").exists()


def test_whole_pictures_are_held_out(zoo, tmp_path):
    target = zoo.target("gemma3")
    chats = [openai_messages([picture(n % 40), f"question {n}"]) for n in range(120)]
    corpus = Corpus(captured(target, dataset(tmp_path, chats), tmp_path / "features"), target)
    training, held_out = (
        {corpus.files[index].image_embeddings.sum().item() for index in part}
        for part in (corpus.training, corpus.held_out)
    )
    assert (len(held_out), len(corpus.held_out) > 3, held_out & training) == (2, True, set())


def test_the_acceptance_loss_is_the_lk_hybrid():
    teacher, draft = torch.tensor([[0.5, 0.5, 0.0]]), torch.tensor([[0.25, 0.5, 0.25]])
    weight, divergence = torch.tensor(-3 * 0.75).exp(), 0.5 * torch.tensor(2.0).log()
    torch.testing.assert_close(
        acceptance(draft.log(), teacher)[0], weight * divergence + (1 - weight) * 0.25
    )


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


def test_a_new_run_keeps_the_draft_that_it_replaces(llama, tmp_path):
    data = prompts(tmp_path, count=5)
    a_run(llama, tmp_path).from_data(data, SHORT)
    a_run(llama, tmp_path, start=DraftShape("medusa")).from_data(data, SHORT)
    kinds = [
        load_draft(folder, llama).config.kind for folder in (tmp_path, tmp_path / "previous-1")
    ]
    assert kinds == ["medusa", "eagle3"]


def test_a_deadline_holds_when_answered_rows_follow_an_unanswered_one(llama, tmp_path):
    answered = [*openai_messages(["Hi"]), {"role": "assistant", "content": "Hello"}]
    data = dataset(tmp_path, [openai_messages(["Hi"]), *[answered] * 20])
    assert a_run(llama, tmp_path, deadline=Deadline(0)).from_data(data, SHORT).answers == 1


def test_a_row_whose_picture_is_under_an_unknown_key_is_not_learnt_as_text(zoo, tmp_path):
    data = dataset(tmp_path, [openai_messages(["<image>\nWhat?"]), openai_messages(["Hi"])])
    assert len(captured(zoo.target("gemma3"), data, tmp_path / "features").names) == 1
    assert str(data.skips) == "1 with a missing image"


@pytest.mark.parametrize("drafter", ["dflash", "dspark", "peagle"])
def test_a_block_drafter_resumes_to_the_same_draft_and_warm_starts(
    llama, tmp_path, monkeypatch, drafter
):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    features = captured(llama, prompts(tmp_path, count=20), tmp_path / "features").folder

    def train(name, start, show):
        settings = replace(QUICK, anchors=8)
        return a_run(llama, tmp_path / name, settings, start, progress=show).from_features(features)

    shape = replace(SHAPE, drafter=drafter)
    cold = losses_of(partial(train, "whole", shape))
    with pytest.raises(KeyboardInterrupt):
        train("resumed", shape, interrupting("Learning"))
    rest = losses_of(partial(train, "resumed", shape))
    assert 1 < len(rest) < len(cold)
    assert rest == cold[-len(rest) :]
    whole, resumed = (load_draft(tmp_path / name, llama) for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed.tensors, whole.tensors, atol=0, rtol=0)

    warm = losses_of(partial(train, "warm", whole))
    assert warm[0] < cold[0] - 0.3
    trained = load_draft(tmp_path / "warm", llama)
    assert trained.config == whole.config
    assert not torch.equal(trained.tensors["fc.weight"], whole.tensors["fc.weight"])
