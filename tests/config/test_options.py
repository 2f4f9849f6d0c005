"""An option is declared once, and no route may drop it, or set one that was left unset."""

import json

import pytest

import miniserve as serve
from miniserve import config
from miniserve.app.deployment import DeploymentOptions
from miniserve.config.base import Options
from miniserve.config.yaml_file import dump, read_options
from miniserve.controller.records import AppRecord
from miniserve.controller.rollout.replicas import replica_config
from miniserve.controller.store import Store
from miniserve.exceptions import ConfigError
from miniserve.spec import DeploymentSpec
from miniserve.wire.channel import decode, encode
from miniserve.wire.messages import StartReplica
from tests.support.harness import ROOT, wait_until
from tests.support.options_page import page

LOGGING = {
    "encoding": "JSON",
    "log_level": "ERROR",
    "enable_access_log": True,
    "additional_log_standard_attrs": ["lineno"],
}
# Some options exclude each other, so it takes three deployments to set them all. None is a default.
FIXED = {
    "name": "Fixed",
    "num_replicas": 2,
    "max_ongoing_requests": 7,
    "max_queued_requests": 11,
    "backpressure_config": {"status_code": 429, "retry_after_s": 2},
    "max_wait_s": 4.5,
    "max_replica_memory": 2**34,
    "user_config": {"on": "no", "big": 2**70, "list": [1.5, None, "é"]},
    "ray_actor_options": {
        "num_cpus": 0.01,
        "num_gpus": 0.25,
        "memory": 1000,
        "resources": {"licence": 1},
        "accelerator_type": "T4",
        "runtime_env": {"env_vars": {"LEVEL": "1"}},
    },
    "warm_start": "off",
    "keep_warm_s": 12,
    "max_replicas_per_node": 9,
    "rolling_update_percentage": 0.29,
    "max_surge_percent": 0,
    "max_constructor_retry_count": 4,
    "progress_deadline_s": 77,
    "rollback_window_s": 0,
    "rollback_on_errors": False,
    "max_latency_ratio": 2.5,
    "health_check_period_s": 3.5,
    "health_check_timeout_s": 13,
    "graceful_shutdown_timeout_s": 6,
    "graceful_shutdown_wait_loop_s": 1,
    "logging_config": LOGGING,
}
TARGET = {
    "min_replicas": 0,
    "max_replicas": 3,
    "initial_replicas": 0,
    "min_active_replicas": 2,
    "target_ongoing_requests": 3,
    "upscale_delay_s": 4,
    "downscale_delay_s": 5,
    "downscale_to_zero_delay_s": 6,
    "upscaling_factor": 0.7,
    "downscaling_factor": 0.8,
    "look_back_period_s": 9,
    "aggregation_function": "max",
    "policy": {"policy_function": "miniserve.autoscaling_policy:default_autoscaling_policy"},
    "metrics_interval_s": 1,
}
DEPLOYMENTS = [
    FIXED,
    {"name": "Target", "autoscaling_config": TARGET},
    {"name": "Adaptive", "autoscaling_config": {"min_replicas": 0, "target_wait_s": 0.3}},
    {"name": "Unset"},
]
HTTP_IN_PLACE = {
    "root_path": "/mounted",
    "request_timeout_s": 41,
    "keep_alive_timeout_s": 42,
    "request_timeout_status": 504,
    "read_timeout_s": 43,
    "ws_ping_interval_s": 48,
    "ws_ping_timeout_s": 49,
    "max_header_bytes": 4400,
    "max_body_bytes": 4500,
    "max_connections": 46,
    "max_queued_bytes": 47_000,
    "trusted_proxies": ["10.0.0.0/8"],
}
RESOURCES = {"CPU": 2, "GPU": 1, "memory": 10**6, "licence": 9, "accelerator_type:T4": 1}

MODULE = f"""
class Part:
    def __init__(self, *parts): ...
    def reconfigure(self, config): ...

def chain(make):
    *parts, last = [make(options) for options in {DEPLOYMENTS!r}]
    return last.bind(*(part.bind() for part in parts))

decorated = chain(lambda options: serve.deployment(**options)(Part))
copied = chain(lambda options: serve.deployment(Part).options(**options))
bare = chain(lambda options: serve.deployment(name=options["name"])(Part))
"""


def test_the_samples_set_every_declared_option_to_other_than_its_default():
    fields = config.HTTPOptions.model_fields
    at_start = {key for key in fields if fields[key].json_schema_extra["restarts"]}
    for group, values, others in [
        (config.DeploymentConfig, FIXED | DEPLOYMENTS[1], set()),
        (config.AutoscalingConfig, TARGET | DEPLOYMENTS[2]["autoscaling_config"], set()),
        (config.ActorOptions, FIXED["ray_actor_options"], set()),
        (config.LoggingConfig, LOGGING, set()),
        (config.HTTPOptions, HTTP_IN_PLACE, at_start),
    ]:
        assert set(values) | others == set(group.model_fields)
        assert all(value != group.model_fields[key].default for key, value in values.items())
    assert list(DeploymentOptions.__annotations__) == list(config.DeploymentConfig.model_fields)


def shows(in_force, given):
    if not isinstance(given, dict):
        return in_force == given
    return all(key == "env_vars" or shows(in_force[key], value) for key, value in given.items())


def test_every_option_travels_by_every_route_and_back_and_unset_stays_unset(instance):
    instance.write("parts.py", MODULE)
    instance.start("--resources", json.dumps(RESOURCES))
    entry = {"name": "default", "import_path": "parts:bare", "deployments": DEPLOYMENTS}
    whole = {"http_options": HTTP_IN_PLACE, "applications": [entry]}
    routes = {
        "decorator": lambda: instance.cli("deploy", "parts:decorated"),
        ".options()": lambda: instance.cli("deploy", "parts:copied"),
        "serve.run": lambda: instance.script("import parts; serve.run(parts.copied)"),
        "YAML": lambda: instance.cli("deploy", instance.write("serve.yaml", dump(whole))),
        "REST": lambda: instance.admin("/api/serve/applications/", "PUT", whole),
    }
    for route, deploy in routes.items():
        deploy()
        wait_until(lambda: instance.app()["status"] == "RUNNING")
        for given in DEPLOYMENTS:
            assert shows(instance.deployment(given["name"])["deployment_config"], given), route
        (stored,) = Store(str(instance.home / "state.db")).load(AppRecord)
        assert [one.config.model_dump() for one in stored.spec.deployments] == DEPLOYMENTS, route
        if route in ("YAML", "REST"):
            assert shows(instance.status()["http_options"], HTTP_IN_PLACE), route
            instance.cli("config", "-o", "back.yaml")
            back = read_options(instance.folder / "back.yaml", config.ServeConfig)
            assert back.model_dump() == whole, route
        instance.admin("/api/serve/applications/default", "DELETE")
        wait_until(lambda: not instance.status()["applications"])

    instance.cli("build", "parts:decorated", "-o", "built.yaml")
    built = read_options(instance.folder / "built.yaml", config.ServeConfig).model_dump()
    assert built["applications"][0]["deployments"] == DEPLOYMENTS


def start_message(options):
    spec = DeploymentSpec(name="Model", config=options)
    return StartReplica(replica_id="Model-1", app="default", spec=spec, config=replica_config(spec))


@pytest.mark.parametrize("options", DEPLOYMENTS, ids=lambda options: options["name"])
def test_every_option_crosses_the_wire_and_unset_stays_unset(options):
    assert decode(encode(start_message(options))).spec.config.model_dump() == options


def test_a_message_may_lack_a_field_or_have_an_unknown_one():
    name, text = encode(start_message(FIXED))
    fields = json.loads(text)
    options = fields["spec"]["config"]
    del options["rolling_update_percentage"]
    for level in (fields, fields["spec"], options, options["logging_config"]):
        level["from_a_later_release"] = 1
    arrived = decode((name, json.dumps(fields))).spec.config
    assert arrived.rolling_update_percentage == 0.2
    assert set(arrived.model_dump()) == set(FIXED) - {"rolling_update_percentage"}


@pytest.mark.parametrize("value", [0, -0.1, 1.01, 20, "20%", True, None, float("nan")])
def test_a_share_outside_its_range_is_refused_in_code(value):
    plain = serve.deployment(lambda: None)
    for route in (serve.deployment, plain.options):
        with pytest.raises(ConfigError, match="rolling_update_percentage should be"):
            route(rolling_update_percentage=value)


@pytest.mark.parametrize("value", [float("inf"), {"limit": float("nan")}, {1, 2}])
def test_a_user_config_that_json_would_alter_is_refused(value):
    with pytest.raises(ConfigError, match="user_config should be something that JSON can encode"):
        serve.deployment(user_config=value)


def test_the_reference_page_is_what_the_declarations_give():
    written = (ROOT / "docs/options.md").read_text()
    assert written == page(), "run: python -m tests.support.options_page > docs/options.md"
    for group in Options.__subclasses__():
        if group.__module__ == config.__name__:
            assert all(f"| `{key}` |" in written for key in group.model_fields), group
