import pytest

import llamacy
from llamacy import tensor as lt


@pytest.fixture(scope="session", params=llamacy.devices()[1:])
def backend(request):
    """Kept open, so that each kernel is compiled once."""
    with lt.Backend(request.param) as opened:
        yield opened


@pytest.fixture
def device(backend):
    return backend.name
