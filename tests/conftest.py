import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvq_plugin.ops import kernels

pytest.register_assert_rewrite("support")

from support import cards

# Keep vLLM from reporting usage, and from probing NVIDIA's server for prebuilt kernels.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HAS_FLASHINFER_CUBIN="1")
# A fit takes time, so only the tests of the default leave it on.
os.environ["KVQ_PROFILE"] = "none"
# Beside a tiny model kvq4 would take a longer window, which would hold most of a test's tokens.
os.environ["KVQ_RECENT_TOKENS"] = "32"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--card", choices=cards.CARDS, help="take the kernel paths of another GPU")


@pytest.fixture(autouse=True, scope="session")
def _card(request):
    if name := request.config.getoption("--card"):
        cards.simulate(name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if obstacle := kernels.obstacle(torch.device("cuda")):
            pytest.fail(f"there is a GPU, but {obstacle}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_teardown(item):
    # These leave tens of gigabytes in torch's pool, which starves the tests in other processes.
    if "2_to_the_31" in item.name and torch.cuda.is_available():
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.models import save_model  # The op tests need no transformers.

    return save_model(tmp_path_factory.mktemp("tiny"), initializer_range=0.1)


@pytest.fixture
def serve():
    from support.web import served

    with contextlib.ExitStack() as stack:
        yield lambda app: stack.enter_context(served(app))
