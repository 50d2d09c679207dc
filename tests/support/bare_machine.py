"""Runs gpu-check's work on tiny shapes, with only PyTorch, Triton and transformers to be had.

Run it as a module, since it blocks imports for good. Its argument is a scratch folder.
"""

import builtins
import sys
from dataclasses import replace
from pathlib import Path

MISSING = (
    *("fastapi", "fastapi_offline", "starlette", "uvicorn", "grpc", "google", "llguidance"),
    *("matplotlib", "pyarrow", "prometheus_client", "router_adapter", "openai", "peft"),
)
MISSING_FOR_US = ("httpx", "typer", "rich")  # transformers brings its own


def block_imports():
    sys.modules.update(dict.fromkeys(MISSING))
    plain_import = builtins.__import__

    def checked_import(name, globals=None, *arguments, **options):
        importer = (globals or {}).get("__name__") or ""
        if name.partition(".")[0] in MISSING_FOR_US and importer.startswith(("tgi_eagle", "tests")):
            raise ModuleNotFoundError(f"{importer} imports {name}")
        return plain_import(name, globals, *arguments, **options)

    builtins.__import__ = checked_import


def tiny(shape):
    decoder = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    decoder |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 2000}
    if shape.image_size is None:
        return shape._replace(config=shape.config | decoder)
    tower = {"hidden_size": 32, "intermediate_size": 24}
    if shape.config["model_type"] == "gemma3":
        decoder |= {"head_dim": 16, "sliding_window": 16}
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 224}
        shape = shape._replace(image_size={"height": 224, "width": 224})
    else:
        decoder |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        tower |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    parts = {"text_config": decoder, "vision_config": tower}
    return shape._replace(
        config=shape.config | {name: shape.config[name] | part for name, part in parts.items()}
    )


def time_tiny_shapes():
    from tgi_eagle.backends import create_backend
    from tgi_eagle.bench.gpu_check.parts import run_sections
    from tgi_eagle.bench.random_models import SHAPES
    from tgi_eagle.bench.step_times import Workload
    from tgi_eagle.bench.synthetic import SyntheticBench
    from tgi_eagle.core.options import ModelOptions

    workload = Workload(
        (1, 3), (3,), context=20, steps=1, prompt_tokens=32, picture=(112, 56), probe_bytes=4096
    )
    for name in ("8b", "qwen2.5-vl-7b", "gemma3-4b"):
        backend = create_backend("reference")
        own = replace(workload, block_nodes=(5,) if name == "8b" else ())
        assert run_sections(SyntheticBench(tiny(SHAPES[name]), backend, ModelOptions(), own))


def test_the_zoo_trains_a_draft(zoo, monkeypatch):
    """What the GPU's tests do before they touch the GPU."""
    from tests.support import zoo as module

    monkeypatch.setattr(module, "TINY_CAPTURE", replace(module.TINY_CAPTURE, max_new_tokens=4))
    monkeypatch.setattr(module, "TINY_TRAINING", replace(module.TINY_TRAINING, epochs=1))
    monkeypatch.setattr("tgi_eagle.train.evaluator._ANSWER_TOKENS", 4)
    assert (zoo.trained_draft("llama") / "model.safetensors").exists()
    assert zoo.target("llama").backend.name == "reference"


def main(scratch):
    block_imports()
    import pytest

    from tgi_eagle.backends.cpu import library
    from tgi_eagle.bench.gpu_check.__main__ import gpu_test_files, pytest_arguments

    library._path = lambda instruction_set: None  # no kernels were compiled
    time_tiny_shapes()
    # All of the GPU's tests are collected, and the one above runs in their place.
    selection = ["-m", "not gpu", "-k", test_the_zoo_trains_a_draft.__name__]
    return pytest.main(
        [*map(str, gpu_test_files()), __file__, *pytest_arguments(scratch), *selection]
    )


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
