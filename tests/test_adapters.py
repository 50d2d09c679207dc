import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import DECODER_LAYERS, save_adapter
from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts, edit_json
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    token_ids,
)
from tests.support.gpu import cuda_target
from tests.support.zoo import PRECISIONS
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import open_target

PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3},
    "alpha_pattern": {r"1\.mlp\.up_proj": 2},
}


def two_adapters(zoo, family, folder):
    """Their listing, and the oracles of the base and of each."""
    base = zoo.oracle(family)
    first = save_adapter(base, folder / "a", 1)
    second = save_adapter(base, folder / "b", 2, DECODER_LAYERS.format("v|up"), **PATTERNS)
    return f"first={folder / 'a'}, {folder / 'b'}", [base, first, second]


def mixed_batch(zoo, family, target, parts, tokens):
    engine = make_engine(
        target, create_drafter(load_draft(zoo.trained_draft(family), target), target), 5
    )
    running = [add(engine, make_request(target, parts, tokens, adapter=n)) for n in range(3)]
    finish(engine, *running)
    return engine, running


@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 5e-4), ("int16", 5e-3), ("int8", 0.5)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_with_speculation_matches_peft(zoo, family, tmp_path, precision, error):
    listing, oracles = two_adapters(zoo, family, tmp_path)
    options = ModelOptions(str(zoo.folder(family)), lora_adapters=listing, **PRECISIONS[precision])
    target = open_target(options)
    assert target.adapters == ("first", str(tmp_path / "b"))
    parts = chat_parts(int(family in VISION_FAMILIES))
    engine, running = mixed_batch(zoo, family, target, parts, 24)

    for sequence, oracle in zip(running, oracles, strict=True):
        expected = oracle.run(parts, token_ids(sequence)[:-1]).logits[-24:]
        torch.testing.assert_close(torch.stack(sequence.logits), expected, atol=error, rtol=5e-4)
        assert_same_answer(answer(make_engine(target), sequence.request), sequence)
        assert_same_answer(answer(engine, sequence.request), sequence)  # from the prefix cache
    assert len({tuple(token_ids(sequence)) for sequence in running}) == 3
    assert engine.statistics.reused_prompt_tokens and sum(
        each.stats.accepted for each in running[1:]
    )
    without = zoo.target(family, precision=precision)
    assert_same_answer(running[0], answer(make_engine(without), make_request(without, parts)))


@pytest.mark.interpreted
def test_adapters_in_padded_graphs(zoo, tmp_path):
    listing, oracles = two_adapters(zoo, "llama", tmp_path)
    target = cuda_target(zoo, "llama", "cpu", lora_adapters=listing)
    _, running = mixed_batch(zoo, "llama", target, chat_parts(0), 6)
    assert [*map(token_ids, running)] == [oracle.greedy(chat_parts(0), 6) for oracle in oracles]


@pytest.mark.parametrize(
    ("family", "settings", "pattern"),
    [
        ("llama", {"use_dora": True}, "use_dora is not supported"),
        ("llama", {"init_lora_weights": "pissa"}, "'pissa' changes the base model"),
        ("llama", {"modules_to_save": ["norm"]}, "modules_to_save is not supported"),
        ("gemma3", {"targets": ["q_proj"]}, "vision_tower.* is adapted, but only"),
    ],
)
def test_what_an_adapter_cannot_do_is_refused_by_name(zoo, tmp_path, family, settings, pattern):
    save_adapter(zoo.oracle(family), tmp_path, 1, **settings)
    with pytest.raises(SetupError, match=pattern):
        open_target(ModelOptions(str(zoo.folder(family)), lora_adapters=str(tmp_path)))


def test_an_adapter_that_does_not_fit_is_refused(zoo, tmp_path):
    def assert_refused(pattern, family="llama", listing=str(tmp_path)):
        with pytest.raises(SetupError, match=pattern):
            open_target(ModelOptions(str(zoo.folder(family)), lora_adapters=listing))

    save_adapter(zoo.oracle("llama"), tmp_path, 1)
    assert_refused(r"lora_[AB].weight has shape", "gemma3")
    assert_refused("is given twice", listing=f"a={tmp_path},a={tmp_path}")
    assert_refused("is not ID", listing="a=b=c")
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), tmp_path / "edited")
    (tmp_path / "edited").replace(tmp_path / "adapter_model.safetensors")
    assert_refused("lora_A.weight is missing")
    edit_json(tmp_path / "adapter_config.json", peft_type="IA3")
    assert_refused("peft_type 'IA3'")
