import pytest

pytest.register_assert_rewrite("tests.support", "integration.support", "peers.support")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))
