import os

import pytest

import scripted
from support import need, succeeds

os.environ.pop("OPENROUTER_API_KEY", None)
os.environ |= {
    "SCRIPTED_KEY": scripted.KEY,
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    # Ray reads these on import. They keep it on loopback, silent, and in this environment.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@pytest.fixture(scope="session")
def engine():
    need(succeeds("docker", "version"), "a Docker engine")


@pytest.fixture(scope="session")
def debian_image(engine):
    """Has bash, git and python3."""
    name = "pier-test-debian:1"
    need(succeeds("docker", "image", "inspect", name), f"the image {name}; run tests/images")
    return name


@pytest.fixture(scope="session")
def locked_image(engine):
    name = os.environ.get("PIER_LOCKED_IMAGE", "pier-bridge:locked")
    need(succeeds("docker", "image", "inspect", name), f"the image {name}; build the Dockerfile (docs/image.md)")
    return name


@pytest.fixture
def model(tmp_path):
    with scripted.Model(tmp_path) as model:
        yield model
        model.release_all()
        model.shutdown()
