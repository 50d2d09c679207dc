"""Writes drafts as other trainers lay them out, from the descriptions of their formats."""

import json
import re

import torch
from safetensors.torch import save_file

from tests.support.driving import random_tensors

AUX_KEY = "eagle_aux_hidden_state_layer_ids"
PLAIN = {"fc_norm": False, "norm_output": False, "scaled_embeddings": False}
MIDLAYER = {r"layers\.0\.": "midlayer."}


def write(folder, settings, tensors, renames=None, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    for pattern, replacement in (renames or {}).items():
        tensors = {re.sub(f"^{pattern}", replacement, name): t for name, t in tensors.items()}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)
    return folder


def llama_settings(config, architecture, **more):
    names = {"hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"}
    names |= {"head_dim", "rms_norm_eps", "rope_theta", "vocab_size", "draft_vocab_size"}
    layers = {"num_hidden_layers": len(config.windows), "max_position_embeddings": 16}
    return {"architectures": [architecture], **config.model_dump(include=names), **layers, **more}


def with_maps(draft):
    is_kept = torch.isin(torch.arange(draft.config.vocab_size), draft.token_ids)
    return {**draft.tensors, "d2t": draft.offsets(), "t2d": is_kept}


def write_medusa(folder, target, own_heads=True, layers=2, file="medusa_lm_head.safetensors"):
    """As TGI reads it. Returns the tensors."""
    width, shapes = target.spec.hidden_size, {}
    for head in range(3):
        for layer in range(layers):
            shapes[f"{head}.{layer}.linear.weight"] = (width, width)
            shapes[f"{head}.{layer}.linear.bias"] = (width,)
        if own_heads:
            shapes[f"{head}.{layers}.weight"] = (target.spec.vocab_size, width)
    settings = {"medusa_num_heads": 2, "medusa_num_layers": layers}
    tensors = random_tensors(shapes)
    write(folder, settings | {"base_model_name_or_path": target.model_id}, tensors, file=file)
    return tensors


def write_mlp(folder, target, tied=False):
    width, inner, vocab = target.spec.hidden_size, 20, target.spec.vocab_size
    shapes = {f"proj.{i}.weight": (inner, inner if i else width) for i in range(2 if tied else 3)}
    for stage in range(1 if tied else 3):
        shapes |= {f"{name}.{stage}.weight": (vocab, inner) for name in ("emb", "head")}
        shapes |= {f"ln.{stage}.{name}": (inner,) for name in ("weight", "bias")}
    settings = {"model_type": "mlp_speculator", "n_predict": 3, "inner_dim": inner}
    settings |= {
        "tie_weights": tied,
        "scale_input": tied,
        "base_model_name_or_path": target.model_id,
    }
    tensors = random_tensors(shapes)
    write(folder, settings, tensors, {"": "speculator."})
    return tensors
