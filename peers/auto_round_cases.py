"""AWQ and GPTQ checkpoints that auto-round writes, with the logits of its own reading of them.

`python -m peers.auto_round_cases` renews the copies in tests/fixtures/auto-round.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.quantized import FIXTURES, PARTS, RECORDED

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "tie_word_embeddings": True,
}
_MIXED = {
    "model.layers.0.self_attn.k_proj": {"bits": 8},
    "model.layers.0.mlp.gate_proj": {"group_size": 64},
    "model.layers.1.mlp.up_proj": {"bits": 16},
}
CASES = {
    "awq": ("auto_awq", {"bits": 4, "group_size": 32, "sym": False}),
    "gptq-mixed": ("auto_gptq", {"bits": 4, "group_size": 32, "sym": True, "layer_config": _MIXED}),
    "gptq-8-bits": ("auto_gptq", {"bits": 8, "group_size": -1, "sym": True}),
    # auto-round has no act order, but its layer reads a g_idx that we scatter.
    "gptq-scattered": ("auto_gptq", {"bits": 4, "group_size": 32, "sym": False}),
    # This format of its own has the tensors of gptq_v2, so we only relabel it.
    "gptq-v2": ("auto_round:gptqmodel", {"bits": 4, "group_size": 32, "sym": False}),
}


def write_case(name, folder):
    layout, settings = CASES[name]
    with TemporaryDirectory() as scratch:
        source = save_checkpoint(Path(scratch) / "float", "llama", **_SHAPE)
        rounder = AutoRound(
            str(source), iters=0, disable_opt_rtn=True, disable_model_free=True, **settings
        )
        _, written = rounder.quantize_and_save(f"{scratch}/out", format=layout)
        shutil.copytree(written, folder, copy_function=shutil.copyfile)
    (folder / "quantization_config.json").unlink()  # config.json has the same
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    if name == "gptq-scattered":
        stated["desc_act"] = True
        _scatter_groups(folder / "model.safetensors")
    if name == "gptq-v2":
        assert stated["packing_format"] == layout
        stated |= {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    edit_json(folder / "config.json", quantization_config=stated)
    _record(folder, stated)
    return folder


def _scatter_groups(path):
    """As under act order, layers with the same input get the same order."""
    tensors = load_file(path)
    for name, group_ids in tensors.items():
        if name.endswith(".g_idx"):
            generator = torch.Generator().manual_seed(int("o_proj" in name))
            tensors[name] = group_ids[torch.randperm(len(group_ids), generator=generator)]
    save_file(tensors, path, {"format": "pt"})


@torch.no_grad()
def _record(folder, stated):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        module = name.removesuffix(".weight") + "."
        own = {key.removeprefix(module): t for key, t in tensors.items() if key.startswith(module)}
        weight.copy_(
            _their_matrix(own, stated, *weight.shape) if "qweight" in own else tensors[name]
        )
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "".join(PARTS)}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    output = model.generate(
        **prompt,
        max_new_tokens=6,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    save_file({"logits": torch.cat(output.logits)}, folder / RECORDED)


def _their_matrix(tensors, stated, outputs, inputs):
    scales = tensors["scales"].float()  # or its products would be rounded to float16
    group_size = inputs // len(scales)
    if stated["quant_method"] == "awq":
        return dequantize_gemm(tensors["qweight"], tensors["qzeros"], scales, 4, group_size).T
    kernels = qlinear_torch if "checkpoint_format" in stated else qlinear_torch_zp
    bits = 32 * len(tensors["qweight"]) // inputs
    rows = []
    for piece in range(pieces := outputs // 32):  # with g_idx, it takes no more outputs than inputs
        own = {k: t if k == "g_idx" else t.chunk(pieces, dim=1)[piece] for k, t in tensors.items()}
        layer = kernels.QuantLinear(bits, group_size, inputs, 32, False, g_idx="g_idx" in own)
        layer.float().load_state_dict(own)
        rows.append(layer(torch.eye(inputs)).T)
    return torch.cat(rows)


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    for case in CASES:
        write_case(case, FIXTURES / case)
