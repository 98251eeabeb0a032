import os

import pytest

import llamacy
from llamacy import tensor as lt

# Vulkan reads these as it starts. Without the layers installed, it goes on without them.
os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
os.environ["VK_LAYER_ENABLES"] = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"


@pytest.fixture(autouse=True)
def silence(capfd):
    """Fails a test that prints, which is how Vulkan's validation layers report an error."""
    yield
    assert capfd.readouterr().out == ""


@pytest.fixture(scope="session", params=llamacy.devices()[1:])
def backend(request):
    """An open backend for each device, shared by tests so that each kernel is compiled once."""
    with lt.Backend(request.param) as opened:
        yield opened


@pytest.fixture
def device(backend):
    return backend.name
