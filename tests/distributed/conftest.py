import pytest

from tests.distributed import ranks


@pytest.fixture(scope="package", autouse=True)
def _close_groups():
    yield
    ranks.close_groups()
