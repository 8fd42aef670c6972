import pytest
from stack import serving


@pytest.fixture(scope="session")
def guard():
    with serving() as url:
        yield url
