"""DFlash, DSpark and P-EAGLE, against the `dflash`, `specforge` and `speculators` packages."""

from unittest import mock

import pytest
import torch
import transformers
from dflash.model import DFlashDraftModel as ZLabModel
from specforge.algorithms.common.dflash_family_model import create_dflash_sdpa_mask
from specforge.modeling.draft.dflash import DFlashDraftModel as SpecForgeDFlash
from specforge.modeling.draft.dspark import DSparkDraftModel as SpecForgeDSpark
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.models.peagle import PEagleDraftModel

from peers.support import STEPS, aux_states, case_for, randomise, vocabulary_maps
from tests.support.draft_case import CLOSE, Case
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.train.initial_weights import blank_draft
from tgi_eagle.train.settings import STARTER_LOOKBACK, DraftShape, TrainSettings
from tgi_eagle.train.start import draft_config

MASK, BLOCK = 7, 8
LAYER = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 4, "head_dim": 16}
LAYER |= {"num_key_value_heads": 2, "num_hidden_layers": 2}
LAYER["rope_parameters"] = {"rope_type": "default", "rope_theta": 80.0}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
WINDOWS["use_sliding_window"] = True
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SPECULATORS = {"dflash": DFlashDraftModel, "dspark": DSparkDraftModel, "peagle": PEagleDraftModel}


def assert_agrees(case, logits_after):
    """`logits_after(root)` are the peer's guesses at the tokens after the one at `root`."""
    for root, served in case.served().items():
        with torch.no_grad():
            torch.testing.assert_close(served, logits_after(root)[:STEPS], **CLOSE)


def layer_config(zoo, family, kind="qwen3", **settings):
    vocab = zoo.target(family).spec.vocab_size
    return transformers.AutoConfig.for_model(kind, **LAYER | settings, vocab_size=vocab)


def zlab_draft(zoo, family, folder, model_class=ZLabModel, nested=None, **settings):
    nested = {"mask_token_id": MASK, "target_layer_ids": [0, 1, 2]} | (nested or {})
    nested = {name: value for name, value in nested.items() if value is not None}
    config = layer_config(
        zoo, family, block_size=BLOCK, num_target_layers=4, dflash_config=nested, **settings
    )
    model = randomise(model_class(config))
    model.save_pretrained(folder)
    return model


def zlab_block(model, case, root, scale=1.0, mask=None):
    """As their generation loop calls the model. Returns the block's normed states."""
    block = [case.tokens[root]] + [MASK] * (BLOCK - 1)
    return model(
        target_hidden=aux_states(case, [layer + 1 for layer in model.target_layer_ids])[:, :root],
        noise_embedding=case.oracle.model.get_input_embeddings().weight[None, block] * scale,
        position_ids=torch.arange(root + BLOCK)[None],
        attention_mask=mask,
    )[0]


def zlab_logits(model, case):
    scale = model.config.dflash_config.get("input_embedding_scale", 1.0)
    head = case.oracle.model.lm_head
    return lambda root: model.compute_logits(zlab_block(model, case, root, scale)[1:], head)


@pytest.mark.parametrize(
    ("family", "nested", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {"target_layer_ids": None}, {"num_hidden_layers": 1, "attention_bias": True}),
        ("llama", {"target_layer_ids": None}, {"rope_parameters": YARN | {"rope_theta": 90.0}}),
        ("llama", {}, WINDOWS),
        ("llama", {}, WINDOWS | {"is_causal": False}),
        ("qwen2_5_vl", {}, WINDOWS | {"is_causal": True}),
        ("gemma3", {}, {}),
        (
            "gemma3",
            {"input_embedding_scale": 6.0, "output_multiplier": 3.0},
            {"final_logit_softcapping": 2.0},
        ),
    ],
    ids=str,
)
def test_zlabs_draft_gives_the_same_logits_here(zoo, tmp_path, family, nested, settings):
    model = zlab_draft(zoo, family, tmp_path, nested=nested, **settings)
    case = case_for(zoo, family, tmp_path, int(family != "llama"))
    assert_agrees(case, zlab_logits(model, case))


@pytest.mark.parametrize("settings", [{}, WINDOWS], ids=["full", "sliding"])
@pytest.mark.parametrize("model_class", [SpecForgeDFlash, SpecForgeDSpark])
def test_specforges_draft_gives_the_same_logits_here(zoo, tmp_path, model_class, settings):
    is_dspark = model_class is SpecForgeDSpark
    heads = {"markov_rank": 5, "enable_confidence_head": True} if is_dspark else {}
    model = zlab_draft(zoo, "llama", tmp_path, model_class, heads, **settings)
    case = case_for(zoo, "llama", tmp_path)

    def logits_after(root):
        """With their trainer's masks, and its labels: DSpark's start at the anchor's row."""
        anchors = (torch.tensor([[root]]), torch.tensor([[True]]), root, BLOCK, "cpu")
        masks = {
            "full_attention": create_dflash_sdpa_mask(*anchors),
            "sliding_attention": create_dflash_sdpa_mask(*anchors, model.sliding_window),
        }
        states = zlab_block(model, case, root, mask=masks)
        states = (states if is_dspark else states[1:])[None, None, :STEPS]
        previous = torch.tensor([[case.tokens[root : root + STEPS]]])
        logits = case.oracle.model.lm_head(states)
        return model.apply_logits_head(logits, prev_token_ids=previous, hidden_states=states)[0, 0]

    assert_agrees(case, logits_after)


def speculators_draft(zoo, family, folder, kind, layer=None, is_reduced=True, **options):
    config = layer_config(zoo, family, **layer or {})
    offsets, mask = vocabulary_maps(config.vocab_size) if is_reduced else (None, None)
    model = SPECULATORS[kind].from_training_args(
        config,
        t2d=mask,
        d2t=offsets,
        draft_vocab_size=len(offsets) if is_reduced else config.vocab_size,
        verifier_name_or_path=str(zoo.folder(family)),
        draft_attn_impl="eager",
        target_layer_ids=[1, 2, 3],
        mask_token_id=MASK,
        **{"block_size": BLOCK, "num_depths": BLOCK, "markov_rank": 5} | options,
    )
    randomise(model)
    if kind == "peagle":
        model.embed_tokens.weight.data.normal_()  # it trains them
    else:
        model.load_verifier_weights()  # which it does not save
    model.save_pretrained(folder)
    return model


def speculators_logits(model, case):
    """What their trainer's forward pass hands to its loss, for one anchor in place of a sample."""
    config = model.config
    kind = config.speculators_model_type
    core = f"speculators.models.{kind}.core"

    def logits_after(root):
        if kind == "peagle":  # its row i holds token i + 1
            tokens, aux_layer_ids = (
                case.tokens[1 : root + 1],
                config.eagle_aux_hidden_state_layer_ids,
            )
            depths = torch.tensor([0] * root + list(range(1, STEPS)))
            anchors = torch.arange(len(depths)).clamp(max=root - 1)
            sampler = mock.patch(
                f"{core}.generate_cod_sample_indices", return_value=(anchors, depths)
            )
            first = root - 1
        else:
            tokens, aux_layer_ids = case.tokens, config.aux_hidden_state_layer_ids
            chosen = torch.tensor([root]), torch.tensor([True])
            sampler = mock.patch(
                "speculators.models.dflash.core.select_anchors", return_value=chosen
            )
            first = 0 if config.sample_from_anchor else 1
        tokens = torch.tensor([tokens + [0] * BLOCK])
        aux = aux_states(case, aux_layer_ids)[:, :root]
        aux = torch.nn.functional.pad(aux, (0, 0, 0, tokens.shape[1] - root))
        with sampler, mock.patch(f"{core}.compute_metrics", return_value=(0, {})) as loss:
            model(
                hidden_states=aux,
                input_ids=tokens,
                loss_mask=torch.ones_like(tokens),
                document_ids=torch.zeros_like(tokens),
                verifier_last_hidden_states=aux[..., :48],
                max_anchors=1,
            )
        logits = loss.call_args.kwargs["logits"] if kind == "peagle" else loss.call_args.args[0]
        return logits[0, first:]

    return logits_after


@pytest.mark.parametrize(
    ("family", "kind", "layer", "options"),
    [
        ("llama", "dflash", {}, {}),
        ("gemma3", "dflash", {}, {"is_reduced": False}),
        ("llama", "dflash", WINDOWS, {}),
        ("llama", "dflash", WINDOWS | {"sliding_window": 3}, {"sliding_window_non_causal": True}),
        (
            "llama",
            "dflash",
            {"kind": "llama", "attention_bias": True},
            {"sample_from_anchor": True},
        ),
        ("qwen2_5_vl", "dspark", {}, {}),
        ("llama", "dspark", WINDOWS, {"is_reduced": False, "confidence_head_with_markov": False}),
        ("llama", "dspark", {}, {"sample_from_anchor": False, "enable_confidence_head": False}),
        ("llama", "dspark", {}, {"markov_rank": 0, "confidence_head_with_markov": False}),
        ("llama", "peagle", {"kind": "llama"}, {"is_reduced": False, "norm_before_fc": True}),
        ("qwen2_5_vl", "peagle", WINDOWS, {"fc_norm": True, "norm_before_residual": True}),
    ],
    ids=str,
)
def test_speculators_draft_gives_the_same_logits_here(zoo, tmp_path, family, kind, layer, options):
    model = speculators_draft(zoo, family, tmp_path, kind, layer, **options)
    case = case_for(zoo, family, tmp_path, int(family != "llama"))
    assert_agrees(case, speculators_logits(model, case))


def loaded_there(case, folder):
    export_draft(case.draft, case.target, "speculators", folder)
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return SpeculatorModel.from_pretrained(folder, config=config).float().eval()


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("llama", "dflash", {}),
        ("gemma3", "dflash", {"windows": (5, None), "causal_layers": "sliding"}),
        ("llama", "dflash", {"lookback": 6, "rope_scaling": YARN, "biases": ("qkv", "output")}),
        ("qwen2_5_vl", "dspark", {}),
        ("llama", "dspark", {"lookback": 6, "causal_layers": "all", "confidence_inputs": None}),
        ("llama", "dspark", {"markov_rank": 0, "confidence_inputs": "state"}),
        ("llama", "peagle", {}),
        ("gemma3", "peagle", {"windows": (None, None), "lookback": 9, "fc_norm": False}),
    ],
    ids=str,
)
def test_our_export_gives_the_same_logits_there(zoo, tmp_path, family, kind, changes):
    case = Case(zoo, family, int(family != "llama"), drafter=kind, block_size=BLOCK, **changes)
    assert_agrees(case, speculators_logits(loaded_there(case, tmp_path), case))


@pytest.mark.parametrize("is_reduced", [False, True])
def test_their_draft_gives_the_same_logits_after_our_export(zoo, tmp_path, is_reduced):
    model = speculators_draft(zoo, "llama", tmp_path, "dspark", WINDOWS, is_reduced)
    case = case_for(zoo, "llama", tmp_path)
    again, root = loaded_there(case, tmp_path / "export"), len(case.request.prompt.tokens)
    before, after = (speculators_logits(each, case)(root) for each in (model, again))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize("fault", ["aux layer", "positions"])
@pytest.mark.parametrize("kind", ["z-lab", *SPECULATORS])
def test_a_planted_off_by_one_fails_the_comparison(zoo, tmp_path, monkeypatch, kind, fault):
    if kind == "z-lab":
        model, logits = zlab_draft(zoo, "llama", tmp_path), zlab_logits
    else:
        model, logits = speculators_draft(zoo, "llama", tmp_path, kind), speculators_logits
    case = case_for(zoo, "llama", tmp_path)
    assert_agrees(case, logits(model, case))

    class ShiftedBlocks(StepBuilder):
        def add_chain(self, table, rotary, start, tokens):
            shift = tokens[-1] == MASK
            super().add_chain(table, lambda position: rotary(position + shift), start, tokens)

    if fault == "aux layer":
        case = case_for(zoo, "llama", tmp_path, aux_boundaries=(1, 2, 4))
    else:
        module = "peagle" if kind == "peagle" else "dflash"
        monkeypatch.setattr(f"tgi_eagle.drafts.kinds.{module}.drafter.StepBuilder", ShiftedBlocks)
    with pytest.raises(AssertionError, match="not close"):
        assert_agrees(case, logits(model, case))


@pytest.mark.parametrize("kind", SPECULATORS)
def test_a_new_draft_as_train_starts_it_gives_the_same_logits_there(zoo, tmp_path, kind):
    """Its attention is sharp from the start, and the starter prompts give it a lookback."""
    target = zoo.target("llama")
    ids = torch.arange(1, target.spec.vocab_size, 2)
    shape = DraftShape(kind, len(ids), lookback=STARTER_LOOKBACK, block_size=BLOCK)
    config = draft_config(target, shape, (1, 2, 3), TrainSettings.unroll_steps)
    case = Case(zoo, "llama", 0, draft=blank_draft(config, ids, target, TrainSettings()))
    assert_agrees(case, speculators_logits(loaded_there(case, tmp_path), case))
