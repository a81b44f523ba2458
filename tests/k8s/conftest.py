"""Every test in this folder needs the tools of `make test-k8s`."""

from pathlib import Path

import pytest

from tests.support.kubernetes import kubernetes


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects tests by their marks.
def pytest_collection_modifyitems(items):
    for item in items:  # pytest passes the whole session's tests, not only this folder's.
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.k8s)


@pytest.fixture(scope="session")
def kube(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster
