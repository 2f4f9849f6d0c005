import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.harness import Instance

pytest_plugins = ["tests.support.apps", "tests.support.handles"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A script's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """No test may find, or disturb, an instance of the person who runs the tests."""
    monkeypatch.setenv("MINISERVE_HOME", str(tmp_path_factory.mktemp("home")))
    for name in ("ADDRESS", "TOKEN", "TLS_CA", "ROLLING_UPDATE_PERCENTAGE"):
        monkeypatch.delenv(f"MINISERVE_{name}", raising=False)


@pytest.fixture
def instance(tmp_path):
    """Not yet started: call `.run(...)` or `.start(...)`."""
    with Instance(tmp_path) as made:
        yield made


@pytest.fixture
def started(instance):
    """A lasting instance with no applications."""
    return instance.start()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One lasting instance for a whole module, for tests that leave each other alone."""
    with Instance(tmp_path_factory.mktemp("shared")) as made:
        yield made.start()
