import pytest

from support.models import save_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"), initializer_range=0.1)
