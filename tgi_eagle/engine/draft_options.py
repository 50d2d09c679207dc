"""Resolves a user's options about the draft, before anything is loaded."""

from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import LOOKUP, NO_DRAFT, SELF_DRAFT, ModelOptions
from tgi_eagle.core.shipped import SHIPPED_PREFIX, shipped_drafts
from tgi_eagle.drafts.checkpoint import KEYWORDS, locate_draft, locate_language_model
from tgi_eagle.drafts.language_model.self_drafter import ONE_RANK_ONLY
from tgi_eagle.drafts.layouts import medusa, mlp
from tgi_eagle.drafts.matching import is_draft_for
from tgi_eagle.drafts.overrides import parse_overrides
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.stored import open_model
from tgi_eagle.speculate.tree_search import parse_paths

FALLBACK = "lookup, for want of a draft"  # as a `draft_name`: the user did not ask for lookup


def resolved(options: ModelOptions) -> ModelOptions:
    """With the target's own id, and with `draft` as a folder or one of `KEYWORDS`."""
    parse_overrides(options.draft_override)
    if options.tree is not None:
        nodes = len(parse_paths(options.tree))
        if options.speculate not in (None, nodes):
            raise SetupError(f"--tree has {nodes} nodes, but --speculate is {options.speculate}")
        options = replace(options, speculate=nodes)
    if options.draft and options.draft not in KEYWORDS:
        name = options.draft_name or options.draft
        options = replace(options, draft=str(_draft_folder(options.draft)), draft_name=name)
    checkpoint = Checkpoint.locate(options.model_id, options.revision, ("config.json",))
    settings = checkpoint.read_json("config.json") if checkpoint.has("config.json") else {}
    if medusa.LAYOUT.claims(settings) or mlp.LAYOUT.claims(settings):
        options = _with_base_model(options, checkpoint, settings)
    if not options.draft:
        options = _with_default_draft(options, settings)

    if options.draft == NO_DRAFT and options.speculate:
        raise SetupError("--speculate and --tree need a draft, but --draft is none")
    if options.draft in (LOOKUP, NO_DRAFT) and (options.tree or options.draft_override):
        raise SetupError(
            "--tree and --draft-override need a trained draft; name one with --draft. "
            "--tree also takes self or a smaller model"
        )
    if options.draft_override and (options.draft == SELF_DRAFT or language_model_folder(options)):
        raise SetupError(
            "--draft-override applies to EAGLE and block drafts, and this is a language model"
        )
    if options.draft == SELF_DRAFT and options.num_shard > 1:
        raise SetupError(ONE_RANK_ONLY)
    return options


def _draft_folder(name: str) -> Path:
    meant = get_close_matches(name.lower(), KEYWORDS, n=1, cutoff=0.75)
    if meant and "/" not in name and not Path(name).exists():
        raise SetupError(f"{name}: no such folder; did you mean --draft {meant[0]}?")
    if not name.startswith(SHIPPED_PREFIX):
        folder = locate_language_model(name) or locate_draft(name)
        return folder.absolute() if str(folder) in KEYWORDS else folder  # as ./self would be
    folders = {draft.name: draft.folder for draft in shipped_drafts()}
    if name not in folders:
        raise SetupError(f"{name}: no such draft; these are shipped: {', '.join(folders)}")
    return folders[name]


def language_model_folder(options: ModelOptions) -> Path | None:
    if not options.draft or options.draft in KEYWORDS:
        return None
    return locate_language_model(options.draft)


def _with_default_draft(options: ModelOptions, settings: dict[str, Any]) -> ModelOptions:
    """The shipped draft for this Hub id, or for these weights, even quantised.

    Otherwise lookup, until `choose_default_drafter` has seen the loaded target.
    """
    text = settings.get("text_config")
    text = text if isinstance(text, dict) else settings
    shape = text.get("num_hidden_layers"), text.get("hidden_size"), text.get("vocab_size")
    for draft in shipped_drafts():
        is_its_target = draft.target_model_id.lower() == options.model_id.lower()
        if not is_its_target and draft.target_shape == shape:  # a fingerprint needs the weights
            model = open_model(options.model_id, options.revision)
            is_its_target = bool(is_draft_for(model, draft.target_fingerprint, draft.folder))
        if is_its_target:
            return replace(options, draft=str(draft.folder), draft_name=draft.name)
    return replace(options, draft=LOOKUP, draft_name=FALLBACK)


def _with_base_model(
    options: ModelOptions, checkpoint: Checkpoint, settings: dict[str, Any]
) -> ModelOptions:
    """As in TGI, a Medusa or MLP repository may stand for the model that it names."""
    if not options.draft:
        folder = locate_draft(options.model_id, options.revision)
        options = replace(options, draft=str(folder), draft_name=options.model_id)
    if "medusa" in settings:  # ModelOpt saves the heads inside their model
        return options
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise SetupError(
            f"{checkpoint.require('config.json')}: base_model_name_or_path is missing; "
            "give this as --draft, and its target as --model-id"
        )
    return replace(options, model_id=base, revision=None)
