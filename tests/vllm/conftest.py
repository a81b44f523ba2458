"""Every test in this folder needs real vLLM."""

from pathlib import Path

import pytest

from tests.support.vllm import require_vllm


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects tests by their marks.
def pytest_collection_modifyitems(items):
    for item in items:  # pytest passes the whole session's tests, not only this folder's.
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.vllm)


@pytest.fixture(scope="session", autouse=True)  # Before any fixture that starts a server.
def _vllm_is_available():
    require_vllm()
