import os
import shutil

import pytest

from integration.support.processes import start_tiny_server

# The commands read these, and a developer's shell must not steer the tests.
SETTINGS = (
    *("MODEL_ID", "REVISION", "DTYPE", "SPECULATE", "MAX_", "TGI_EAGLE_", "API_KEY", "CORS_"),
    *("PAYLOAD_LIMIT", "WATERMARK_", "DISABLE_", "VALIDATION_", "GRACEFUL_", "WORLD_SIZE"),
    *("NUM_SHARD", "LORA_ADAPTERS", "KV_CACHE_DTYPE", "QUANTIZE"),
)


@pytest.fixture(scope="session", autouse=True)
def _plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(SETTINGS)]:
            patch.delenv(name)
        if shutil.which("nvidia-smi"):  # these tests compare bits
            patch.setenv("TGI_EAGLE_BACKEND", "cpu")
        yield


@pytest.fixture(scope="session")
def server(zoo):
    """`tgi-eagle serve` for the tiny Gemma3, with a cache of 512 tokens."""
    with start_tiny_server(zoo, "gemma3", "--max-batch-total-tokens", 512) as server:
        yield server
