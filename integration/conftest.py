import os

import pytest

# The commands read these, and a developer's shell must not steer the tests.
SETTINGS = ("MODEL_ID", "REVISION", "DTYPE", "SPECULATE", "MAX_BATCH_", "MAX_TOTAL_", "TGI_EAGLE_")


@pytest.fixture(scope="session", autouse=True)
def _plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(SETTINGS)]:
            patch.delenv(name)
        yield
