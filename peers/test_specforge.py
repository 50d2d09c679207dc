import pytest
import torch
import transformers
from specforge.modeling.draft.llama3_eagle import (
    LlamaForCausalLMEagle3,
    prepare_decoder_attention_mask,
)
from torch.nn import functional

from peers.support import (
    STEPS,
    assert_server_agrees,
    aux_states,
    case_for,
    randomise,
    vocabulary_maps,
)
from tests.support.draft_case import Case
from tests.support.layouts import AUX_KEY
from tgi_eagle.drafts.export import export_draft

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32


@torch.no_grad()
def unrolled(model, case, passes_normed_state=False):
    """As their trainer calls the model, with ids that count layers' outputs."""
    aux_layer_ids = [layer + 1 for layer in model.config.eagle_config[AUX_KEY]]
    hidden = model.project_hidden_states(aux_states(case, aux_layer_ids))
    tokens, cache, logits = torch.tensor([case.tokens[1:]]), [[], []], []
    mask = prepare_decoder_attention_mask(torch.ones_like(tokens), tokens.shape, hidden, 0)
    positions = torch.arange(tokens.shape[1])[None]
    for _ in range(STEPS):
        hidden = model.backbone(model.embed_input_ids(tokens), hidden, cache, mask, positions)
        logits.append(model.compute_logits(hidden))
        hidden = model.norm(hidden) if passes_normed_state else hidden
        tokens = functional.pad(tokens[:, 1:], (0, 1))
    return logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"fc_norm": True, "norm_output": True}),
        ("llama", {"norm_output": False, "rope_parameters": LLAMA3 | {"rope_theta": 90.0}}),
        ("llama", {"hidden_size": 32, "target_hidden_size": 48}),
        ("gemma3", {"rms_norm_eps": 1e-2}),
    ],
    ids=str,
)
def test_their_draft_gives_the_same_logits_here(zoo, tmp_path, family, settings):
    target = zoo.target(family)
    offsets, mask = vocabulary_maps(target.spec.vocab_size)
    shape = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **shape | settings,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=len(mask),
        draft_vocab_size=len(offsets),
        eagle_config={AUX_KEY: [0, 1, 2]},
    )
    model = randomise(LlamaForCausalLMEagle3(config))
    model.d2t.copy_(offsets)
    model.t2d.copy_(mask)
    weights = model.state_dict()
    if "target_hidden_size" not in settings:  # their exports leave the target's table out
        weights.pop("embed_tokens.weight").copy_(target.read_embeddings())
    model.save_pretrained(tmp_path, state_dict=weights)
    case = case_for(zoo, family, tmp_path, int(family != "llama"))
    assert_server_agrees(case, unrolled(model, case))


@pytest.mark.parametrize("norms", [False, True], ids=["eagle3", "eagle3.1"])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_our_export_gives_the_same_logits_there(zoo, tmp_path, family, norms):
    case = Case(zoo, family, int(family != "llama"), fc_norm=norms, norm_output=norms)
    export_draft(case.draft, case.target, "specforge", tmp_path)
    model, report = LlamaForCausalLMEagle3.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    # Loading builds the model without memory, and leaves its rotary tables unfilled.
    model.midlayer.self_attn._init_rope()
    assert_server_agrees(case, unrolled(model.eval(), case, passes_normed_state=norms))
