"""Config ids and versions stay the same across releases whose records have different fields."""

import pytest
from pydantic import Field

from miniserve.config import options_that_restart
from miniserve.config.base import Options
from miniserve.spec import DeploymentSpec, ReplicaConfig, Source
from tests.support.apps import App
from tests.support.harness import wait_until

LIMITS = {"max_ongoing_requests": 5, "health_check_period_s": 10, "health_check_timeout_s": 30}

RECONFIGURE = """
def reconfigure(self, config):
    record("APP-configs", repr(config.pop("value")))
    if config.get("fails"):
        raise ValueError("bad setting")
"""

# Loaded by every process of an instance. Only the controller's ReplicaConfig gains the field.
NEWER_CONTROLLER = """
import importlib.util
import sys


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "miniserve.controller.rollout.replicas":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: add_field(execute, module)
        return spec


def add_field(execute, module):
    execute(module)
    plain = module.replica_config

    class NewerConfig(module.ReplicaConfig):
        added: int = 0

    def replica_config(spec):
        record("newer-configs")
        return NewerConfig(**dict(plain(spec)), added=1)

    module.replica_config = replica_config


sys.meta_path.insert(0, Finder())
"""
NEWER_CONTROLLER_PRELUDE = """
def record(name):
    with open(f"{folder}/{{name}}.record", "a") as file:
        print("called", file=file)
"""


class NewerConfig(ReplicaConfig):
    added: int = 0


class NewerSource(Source):
    added: int = 0


def version(source):
    return DeploymentSpec(name="Model", source=source).with_version(0).version


def deploy_user_config(app, user_config, code=0, **options):
    override = {"name": "Model", "user_config": user_config, **options}
    app.deploy_file(deployments=[override], code=code)


@pytest.mark.parametrize("kind", [ReplicaConfig, NewerConfig])
def test_a_config_has_its_released_id_while_added_fields_have_their_default(kind):
    assert kind(**LIMITS).id == ":95ea87efaf"
    assert kind(**LIMITS, user_config={"a": 1}).id == "2696610e78:95ea87efaf"


@pytest.mark.parametrize("kind", [Source, NewerSource])
def test_a_source_has_its_released_version_while_added_fields_have_their_default(kind):
    assert version(kind(import_path="a:app", cwd="/a", sys_path=["/b"])) == "701b3be13a"


def test_an_added_field_counts_once_it_is_used():
    assert NewerConfig(**LIMITS, added=1).id != NewerConfig(**LIMITS).id
    assert version(NewerSource(added=1)) != version(NewerSource())


def test_an_option_restarts_whatever_else_its_schema_says():
    class Group(Options):
        fixed: int = Field(0, json_schema_extra={"restarts": True, "since": "2"})
        live: int = Field(0, json_schema_extra={"restarts": False, "since": "2"})

    assert options_that_restart(Group(fixed=1, live=1)) == {"fixed": 1}


def test_a_controller_with_an_added_field_converges_with_a_replica_that_lacks_it(instance):
    site = instance.folder.parent / "site"
    site.mkdir()
    prelude = NEWER_CONTROLLER_PRELUDE.format(folder=instance.folder)
    (site / "sitecustomize.py").write_text(prelude + NEWER_CONTROLLER)
    app = App(instance.start(env={"PYTHONPATH": str(site)}))
    app.write_model("v1", methods=RECONFIGURE)
    deploy_user_config(app, {"value": 1}, progress_deadline_s=10)
    pids = app.pids()
    deploy_user_config(app, {"value": 2}, progress_deadline_s=10)
    assert instance.records("newer-configs")
    assert app.records("configs") == ["1", "2"]
    assert app.pids() == pids


def test_reconfigure_runs_when_the_user_config_differs_as_json(app):
    app.write_model("v1", methods=RECONFIGURE)
    for value in (1, 1.0, True):
        deploy_user_config(app, {"value": value, "other": 0})
    deploy_user_config(app, {"other": 0, "value": True}, max_ongoing_requests=7)
    assert app.records("configs") == ["1", "1.0", "True"]


def test_after_a_failed_reconfigure_the_previous_user_config_is_applied_again(app):
    app.write_model("v1", methods=RECONFIGURE)
    deploy_user_config(app, {"value": 1})
    pids = app.pids()
    deploy_user_config(app, {"value": 2, "fails": True}, code=1)
    wait_until(lambda: app.records("configs") == ["1", "2", "1"])
    assert app.pids() == pids
