import os
import shutil

import pytest

pytest.register_assert_rewrite("tests.support", "integration.support", "peers.support")

HAS_GPU = shutil.which("nvidia-smi") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")
    if item.get_closest_marker("interpreted"):
        if HAS_GPU:
            pytest.skip("with a GPU, Triton compiles its kernels")
        from tests.support import flash, interpreter  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def _cpu_by_default():
    """Tests compare bits, so only those that ask for a GPU get one."""
    with pytest.MonkeyPatch.context() as patch:
        if HAS_GPU:
            from tgi_eagle import backends

            choose = backends.device_kind
            patch.setattr(backends, "device_kind", lambda name: choose(name or "cpu"))
        yield


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.zoo import Zoo

    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent  # the run's folder, so that the workers share what they build
    (base / "zoo").mkdir(exist_ok=True)
    return Zoo(base / "zoo")
