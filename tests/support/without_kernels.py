"""A pytest plugin for a checkout that was never built, as `make gpu-check` may find.

The GPU's tests use the cpu backend to train their tiny drafts and to compare with. Where its
kernels are not compiled, the reference backend stands in.
"""

import pytest


@pytest.fixture(scope="session", autouse=True)
def _reference_for_cpu():
    from tgi_eagle.backends import BACKENDS, CpuBackend
    from tgi_eagle.core.errors import SetupError

    with pytest.MonkeyPatch.context() as patch:
        try:
            CpuBackend()
        except SetupError:
            patch.setitem(BACKENDS, "cpu", BACKENDS["reference"])
        yield
