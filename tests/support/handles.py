"""Fixtures that let the test process itself hold handles to the module's shared instance."""

import importlib
import sys

import pytest

import miniserve as serve
from miniserve.routing import current


@pytest.fixture(scope="module")
def deploy(shared):
    """Deploy source under a name and a prefix of that name. Returns the imported module."""

    def deploy(name, source, *flags):
        shared.deploy(source, "--name", name, "--route-prefix", f"/{name}", *flags, module=name)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    sys.path.append(str(shared.folder))
    yield deploy
    sys.path.remove(str(shared.folder))
    current.close()


@pytest.fixture
def handle_of(shared, own_home, monkeypatch):
    monkeypatch.setenv("MINISERVE_HOME", str(shared.home))
    return serve.get_app_handle
