import pytest

from tests.support.pool import valkey
from tests.support.vllm import require_vllm


def pytest_runtest_setup(item):
    if item.get_closest_marker("pool"):
        require_vllm()


@pytest.fixture(scope="module")
def store():
    with valkey() as server:
        yield server
