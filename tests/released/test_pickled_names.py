"""Pickles that the release wrote still find the functions and classes that they name."""

import json
import pickle
import pkgutil
from pathlib import Path

import pytest

import miniserve as serve
from tests.released.private import stored_pickles

# From each public name to the `module:name` by which a pickle of the release refers to it.
PUBLIC_NAMES = json.loads((Path(__file__).parent / "golden/pickled-names.json").read_text())
# Private classes whose instances a program can get from the public API, and so can pickle.
CLASSES_OF_PUBLIC_VALUES = [
    "miniserve._context:ReplicaContext",
    "miniserve._context:ReplicaID",
    "miniserve.api:ApplicationStatus",
    "miniserve.api:DeploymentStatus",
    "miniserve.api:ServeStatus",
    "miniserve.api:Status",
    "miniserve.config:ActorOptions",
    "miniserve.config:DeploymentConfig",
    "miniserve.config:RuntimeEnv",
]
# A released peer loads these from the pickles of handle calls, and it has no table of moved names.
SENT_TO_PEERS = [
    "miniserve.app.errors:_rebuild",
    "miniserve.app.errors:unpack_error",
    "miniserve.app.pickling:_cached",
    "miniserve.app.pickling:_decorated",
    "miniserve.app.pickling:_in_module",
    "miniserve.handle:DeploymentHandle",
    "miniserve.handle:_MethodHandle",
]


def pickle_of(path):
    """A pickle that is only a reference to `module:name`."""
    module, name = path.split(":")
    return pickle.PROTO + b"\x05" + pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP


@pytest.mark.parametrize(("old", "new"), stored_pickles.MOVED.items())
def test_a_moved_name_loads_from_where_it_is_today(old, new):
    assert stored_pickles.loads(pickle_of(old)) is pkgutil.resolve_name(new)


@pytest.mark.parametrize(("public", "pickled"), PUBLIC_NAMES.items())
def test_a_public_name_loads_under_its_released_name(public, pickled):
    assert stored_pickles.loads(pickle_of(pickled)) is pkgutil.resolve_name(public)


@pytest.mark.parametrize("path", CLASSES_OF_PUBLIC_VALUES)
def test_the_class_of_a_public_value_loads_under_its_released_name(path):
    # Two of them now have Ray Serve's names, such as `ApplicationStatusOverview`.
    name = stored_pickles.loads(pickle_of(path)).__name__.removesuffix("Overview")
    assert name == path.split(":")[1]


@pytest.mark.parametrize("path", SENT_TO_PEERS)
def test_a_name_that_released_peers_load_has_not_moved(path):
    value = pickle.loads(pickle_of(path))
    assert f"{value.__module__}:{value.__qualname__}" == path


def test_a_method_of_a_moved_class_loads():
    data = pickle_of("miniserve._deployment:Deployment.bind")
    assert stored_pickles.loads(data) is serve.Deployment.bind
