"""llama.cpp as a contender. It gets the same decoder, and our vision tower's output for free."""

import ctypes
import tempfile
import time
from functools import cache
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch

from tgi_eagle.backends import create_backend
from tgi_eagle.bench.results import BenchRequest, Timed
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.layers.vocabulary import head_name
from tgi_eagle.loading.target import Target, load_target

_BATCH_TOKENS = 512
_QUIET = llama_cpp.llama_log_callback(lambda level, text, data: None)


def write_gguf(target: Target, kind: str, path: Path) -> None:
    spec, text = target.spec, target.config.get_text_config()
    if text.model_type != "llama" or text.rope_parameters["rope_type"] != "default":
        raise SetupError("it is compared on Llama decoders without rotary scaling only")
    if target.quantization is not None:
        raise SetupError("it needs the float checkpoint, which it quantises itself")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_block_count(len(spec.layers))
    writer.add_feed_forward_length(spec.intermediate_size)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_rope_dimension_count(spec.head_dim)
    writer.add_rope_freq_base(text.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
    for name, stored in target.weights.stored.items():
        if name.startswith(("model.", "lm_head.")):
            tensor = stored.read(()).float()
            if ".q_proj." in name or ".k_proj." in name:  # it rotates neighbouring channels
                tensor = (
                    tensor.unflatten(0, (-1, 2, spec.head_dim // 2)).transpose(1, 2).flatten(0, 2)
                )
            stored_as = gguf.GGMLQuantizationType[kind.upper() if tensor.ndim == 2 else "F32"]
            if kind == "q4_0" and name == head_name(spec, target.weights):
                stored_as = gguf.GGMLQuantizationType.Q8_0  # llama-quantize spares the head too
            data = gguf.quants.quantize(tensor.numpy(), stored_as)
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Peer:
    def __init__(self, kind: str, options: ModelOptions) -> None:
        self.target = target = load_target(options, create_backend("cpu"))
        llama_cpp.llama_log_set(_QUIET, None)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(target, kind, path := Path(folder, "decoder.gguf"))
            model = llama_cpp.llama_model_load_from_file(
                bytes(path), llama_cpp.llama_model_default_params()
            )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = min(target.spec.max_positions, 8192)
        settings.n_batch = settings.n_ubatch = _BATCH_TOKENS
        settings.n_threads = settings.n_threads_batch = target.backend.threads
        self.context = model and llama_cpp.llama_init_from_model(model, settings)
        if not self.context:
            raise SetupError("it could not load the converted model")

    def run(self, rows: torch.Tensor) -> int:
        """The token that follows these tokens `[rows]` or embeddings `[rows, hidden_size]`."""
        for chunk in rows.split(_BATCH_TOKENS):
            batch = llama_cpp.llama_batch(n_tokens=len(chunk))
            if chunk.ndim == 1:
                tokens = chunk.int()  # named, so that it outlives the call
                batch.token = ctypes.cast(tokens.data_ptr(), llama_cpp.llama_token_p)
            else:
                batch.embd = ctypes.cast(chunk.data_ptr(), ctypes.POINTER(ctypes.c_float))
            if status := llama_cpp.llama_decode(self.context, batch):
                raise SetupError(f"llama_decode returned {status}")
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return int(np.ctypeslib.as_array(logits, (self.target.spec.vocab_size,)).argmax())


_peer = cache(_Peer)


@torch.inference_mode()
def ask_llama_cpp(kind: str, options: ModelOptions, request: BenchRequest) -> Timed:
    peer = _peer(kind, options)
    target, prompt = peer.target, peer.target.input_processor.encode_chat(request.messages)
    rows = torch.tensor(prompt.tokens)
    if prompt.images:
        prompt.overlay_images(rows := target.decoder.embed(rows), 0)
        time.sleep(0.3)  # until PyTorch's threads have stopped spinning
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(peer.context), False)
    ends = frozenset() if request.ignore_eos else target.eos_token_ids
    asked, tokens = time.monotonic(), [peer.run(rows)]
    first = time.monotonic()
    while len(tokens) < request.max_new_tokens and tokens[-1] not in ends:
        tokens.append(peer.run(torch.tensor(tokens[-1:])))
    last, text = time.monotonic(), target.tokenizer.decode(tokens, skip_special_tokens=True)
    return Timed(text, len(tokens), asked, first, last)
