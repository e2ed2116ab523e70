import pytest

from tests.launching import Ranks


@pytest.fixture(scope="session")
def two_ranks():
    """By device: a process group serves only one."""
    with Ranks() as on_cpu, Ranks() as on_gpu:
        yield {"cpu": on_cpu, "cuda": on_gpu}
