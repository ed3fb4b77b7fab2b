"""The opt-in suite: nothing here runs unless `--agent` names it. docs/agents.md says how to run it."""

import os

import pytest

NAMES = ["mini", "claude", "codex", "hermes", "sdks"]

# Harbor and Pier would otherwise reach for the network when they are imported.
os.environ.update(HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")


def pytest_addoption(parser):
    parser.addoption("--agent", action="append", default=[], choices=[*NAMES, "all"], help="test this real agent")
    parser.addoption("--image", default="pier-agents:{agent}", help="the image that has it (default: %(default)s)")


@pytest.fixture(scope="session")
def image_of(pytestconfig):
    """Gives an agent's image, or skips the test if that agent was not asked for."""

    def image(agent):
        if not {agent, "all"} & set(pytestconfig.getoption("--agent")):
            pytest.skip(f"needs --agent {agent}")
        return pytestconfig.getoption("--image").format(agent=agent)

    return image
