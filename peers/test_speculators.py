import pytest
import torch
import transformers
from speculators import SpeculatorModel
from speculators.models.eagle3 import Eagle3DraftModel

from peers.support import (
    STEPS,
    assert_server_agrees,
    aux_states,
    case_for,
    randomise,
    vocabulary_maps,
)
from tests.support.draft_case import Case
from tgi_eagle.drafts.export import export_draft

LAYER = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 4, "head_dim": 16}
LAYER |= {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 80.0}}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}


@torch.no_grad()
def unrolled(model, case):
    logits, tokens = [], torch.tensor([case.tokens[1:]])
    model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output))
    aux = aux_states(case, model.config.eagle_aux_hidden_state_layer_ids)
    model(aux, tokens, document_ids=torch.zeros_like(tokens), ttt_steps=STEPS)
    return logits


@pytest.mark.parametrize(
    ("kind", "layer", "flags"),
    [
        ("llama", {}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"norm_before_residual": True}),
        ("llama", {"num_hidden_layers": 3}, {"norm_before_fc": True, "norm_output": True}),
        ("qwen3", {}, {"fc_norm": True, "norm_output": True, "target_layer_ids": [0, 3]}),
        ("qwen3", {"num_hidden_layers": 2, "use_sliding_window": True, **WINDOWS}, {}),
    ],
    ids=str,
)
def test_their_draft_gives_the_same_logits_here(zoo, tmp_path, kind, layer, flags):
    vocab = zoo.target("llama").spec.vocab_size
    offsets, mask = vocabulary_maps(vocab)
    options = {"norm_before_residual": False, "target_layer_ids": [1, 2, 3], "ttt_steps": 3} | flags
    model = Eagle3DraftModel.from_training_args(
        transformers.AutoConfig.for_model(
            kind, **LAYER | {"num_hidden_layers": 1} | layer, vocab_size=vocab
        ),
        t2d=mask,
        d2t=offsets,
        draft_vocab_size=len(offsets),
        verifier_name_or_path=str(zoo.folder("llama")),
        draft_attn_impl="eager",
        **options,
    )
    randomise(model).save_pretrained(tmp_path)
    case = case_for(zoo, "llama", tmp_path)
    # Their trainer keeps a window where it was at step 0. Servers move it with each token.
    assert_server_agrees(case, unrolled(model, case), 1 if "sliding_window" in layer else STEPS)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"windows": (None, None), "norm_before_residual": True, "norm_output": False}),
        ("llama", {"lookback": 6}),
        ("gemma3", {}),
        ("qwen2_5_vl", {"mrope_section": None}),
    ],
    ids=str,
)
def test_our_export_gives_the_same_logits_there(zoo, tmp_path, family, changes):
    case = Case(zoo, family, int(family != "llama"), **changes)
    export_draft(case.draft, case.target, "speculators", tmp_path)
    config = Eagle3DraftModel.config_class.from_pretrained(tmp_path)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(tmp_path, config=config).float().eval()
    assert_server_agrees(case, unrolled(model, case), 1 if "lookback" in changes else STEPS)
