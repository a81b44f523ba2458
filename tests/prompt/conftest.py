import pytest

from tests.prompt.tiny import write_model
from warmroute.prompt.encoder import Encoder


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path)


@pytest.fixture
def encoder(model):
    return Encoder.load(model)
