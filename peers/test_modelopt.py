import modelopt.torch.speculative as speculative
import pytest
import torch
import transformers
from modelopt.torch.export import export_speculative_decoding

from peers.support import STEPS, case_for, randomise, vocabulary_maps
from tests.support.checkpoints import chat_parts
from tests.support.draft_case import CLOSE
from tests.support.driving import answer, make_engine, make_request
from tests.support.layouts import AUX_KEY
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter


@pytest.fixture
def model(zoo):
    return transformers.AutoModelForCausalLM.from_pretrained(
        zoo.folder("llama"), dtype=torch.float32
    )


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("is_reduced", [False, True])
@torch.no_grad()
def test_their_eagle3_gives_the_same_logits_here(zoo, model, tmp_path, layers, is_reduced):
    offsets, _ = vocabulary_maps(model.config.vocab_size)
    layer = {"num_hidden_layers": layers, "intermediate_size": 40, "num_attention_heads": 4}
    layer |= {"num_key_value_heads": 2, "head_dim": 12, AUX_KEY: [0, 1, 2]}
    layer |= {"draft_vocab_size": len(offsets)} if is_reduced else {}
    settings = {"eagle_architecture_config": layer, "eagle_use_torch_compile": False}
    model = speculative.convert(model, [("eagle", settings)]).eval()
    module = randomise(model.eagle_module)
    if is_reduced:
        module.d2t.copy_(offsets)
    export_speculative_decoding(model, export_dir=tmp_path)

    # Their exporter adds a scaling for long contexts, which their own model does not have.
    assert "yarn" in " ".join(load_draft(tmp_path, zoo.target("llama")).assumptions)
    case = case_for(zoo, "llama", tmp_path, rope_scaling=None)
    assert case.draft.layout == "ModelOpt"
    for root, served in case.served().items():
        # As in their `pseudo_speculative_generate`, but along the true tokens.
        model.model(torch.tensor([case.tokens[:root]]))
        hidden = module.fc(model.pop_and_gather_aux_hiddens())
        module._maybe_init_rope()
        for depth in range(STEPS):
            embeddings = model.model.embed_tokens(torch.tensor([case.tokens[1 : root + 1 + depth]]))
            mask = model._prepare_decoder_attention_mask(
                None, hidden.shape[:2], 0, "cpu", hidden.dtype
            )
            _, state, logits, _ = model._eagle_forward(hidden, embeddings, mask, None)
            torch.testing.assert_close(served[depth], logits[0, -1], **CLOSE)
            hidden = torch.cat([hidden, state[:, -1:]], dim=1)


@torch.no_grad()
def test_their_medusa_gives_the_same_logits_here(zoo, model, tmp_path):
    model = speculative.convert(
        model, [("medusa", {"medusa_num_heads": 3, "medusa_num_layers": 2})]
    )
    randomise(model.medusa_heads)
    model.save_pretrained(tmp_path)

    target, served = zoo.target("llama"), []
    chain = [(0,), (0, 0), (0, 0, 0)]
    drafter = create_drafter(load_draft(tmp_path, target), target, chain, quantize=False)
    ranked = drafter._ranked
    drafter._ranked = lambda s, logits, *rest: served.append(logits) or ranked(s, logits, *rest)
    request = make_request(target, chat_parts(0), 8)
    answer(make_engine(target, drafter, speculate=3), request)
    state = model.model(torch.tensor([request.prompt.tokens])).last_hidden_state[0, -1]
    torch.testing.assert_close(served[:3], [head(state) for head in model.medusa_heads], **CLOSE)
