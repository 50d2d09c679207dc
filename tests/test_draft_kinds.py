"""The table of kinds: the docs' recipe for a new one, and the precision at which one is served."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import chat_parts
from tests.support.driving import answer, make_request, random_draft, token_ids
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.drafts.kinds import KINDS, create_drafter
from tgi_eagle.engine.builder import load_engine

DOCS = (Path(__file__).parents[1] / "docs/drafts.md").read_text()


def block(language):
    recipe = DOCS.partition("## Adding a kind of draft")[2]
    return re.search(f"```{language}\n(.*?)```", recipe, re.DOTALL)[1]


@pytest.mark.parametrize("speculate", [None, 2], ids=["auto", "fixed"])
def test_the_docs_toy_drafter_is_one_file_and_one_entry(zoo, tmp_path, monkeypatch, speculate):
    (tmp_path / "repeat.py").write_text(block("python"))
    monkeypatch.setitem(KINDS, "repeat", runpy.run_path(tmp_path / "repeat.py")["KIND"])
    spec = zoo.target("llama").spec
    config = json.loads(block("json")) | {
        "target_layers": len(spec.layers),
        "target_hidden_size": spec.hidden_size,
        "vocab_size": spec.vocab_size,
        "draft_vocab_size": spec.vocab_size,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

    options = ModelOptions(str(zoo.folder("llama")), draft=str(tmp_path), speculate=speculate)
    engine = load_engine(options)
    stammer = {"logit_bias": {40: 100}}
    sequence = answer(engine, make_request(engine.target, chat_parts(0), 20, sampling=stammer))
    assert token_ids(sequence) == [40] * 20
    assert sequence.stats.accepted >= (9 if speculate else 1)
    assert not engine.head.failures


def test_a_kind_with_tensors_needs_their_file(zoo, tmp_path):
    target = zoo.target("llama")
    save_draft(random_draft(target), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"model\.safetensors: the file is missing"):
        load_draft(tmp_path, target)


@pytest.mark.parametrize(("dtype", "is_exact"), [(None, False), ("float32", True)])
def test_a_draft_is_quantized_unless_float32_was_asked_for(zoo, dtype, is_exact):
    target = replace(zoo.target("llama"), dtype=dtype)
    draft = random_draft(target)
    aux = torch.randn(1, 3 * target.spec.hidden_size)
    served = create_drafter(draft, target)._network.combine_hidden_states(aux)
    exact = create_drafter(draft, target, quantize=False)._network.combine_hidden_states(aux)
    assert torch.equal(served, exact) == is_exact
    torch.testing.assert_close(served, exact, atol=0.05, rtol=0)
