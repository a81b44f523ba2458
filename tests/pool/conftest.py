from tests.support.vllm import require_vllm


def pytest_runtest_setup(item):
    if item.get_closest_marker("pool"):
        require_vllm()
