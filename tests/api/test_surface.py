"""The names that a Ray Serve program imports, and the refusals of those that are absent."""

import pytest

import miniserve as serve
from miniserve._unsupported import ADVICE
from miniserve.app import graph
from miniserve.app.deployment import DeploymentOptions
from miniserve.config import DeploymentConfig
from miniserve.exceptions import RayServeException
from miniserve.handle import DeploymentHandle


@serve.deployment
class Model:
    def __call__(self):
        return "plain"


def test_the_usual_imports_work():
    from miniserve import serve as renamed
    from miniserve.config import AutoscalingConfig, HTTPOptions, ProxyLocation  # noqa: F401
    from miniserve.metrics import Counter, Gauge, Histogram  # noqa: F401

    assert renamed is serve and all(getattr(serve, name) for name in serve.__all__)
    assert serve.deployment.__module__ == "miniserve.api.deployment"


def test_a_config_is_built_from_the_types_of_the_schema():
    from miniserve import schema

    options = schema.RayActorOptionsSchema(num_cpus=2)
    deployment = schema.DeploymentSchema(name="Model", num_replicas=2, ray_actor_options=options)
    logging = schema.LoggingConfig(encoding=schema.EncodingType.JSON)
    app = schema.ServeApplicationSchema(import_path="main:app", deployments=[deployment])
    config = schema.ServeDeploySchema(applications=[app], logging_config=logging)
    assert config.model_dump(mode="json") == {
        "logging_config": {"encoding": "JSON"},
        "applications": [
            {
                "import_path": "main:app",
                "deployments": [
                    {"name": "Model", "num_replicas": 2, "ray_actor_options": {"num_cpus": 2}}
                ],
            }
        ],
    }


def test_the_typed_options_are_the_real_ones():
    assert DeploymentOptions.__annotations__.keys() == DeploymentConfig.model_fields.keys()


def test_options_make_an_altered_copy():
    altered = Model.options(name="Other", num_replicas=3, ray_actor_options={"num_gpus": 0.5})
    altered = altered.options(user_config={"a": 1}, max_queued_requests=7)
    assert (altered.name, altered.num_replicas, altered.user_config) == ("Other", 3, {"a": 1})
    assert (altered.ray_actor_options, altered.max_queued_requests) == ({"num_gpus": 0.5}, 7)
    assert (Model.name, Model.num_replicas, Model.max_ongoing_requests) == ("Model", 1, 5)
    assert altered.func_or_class()() == "plain"


def test_binding_names_each_bound_object_once_and_dependencies_first():
    shared = Model.bind()
    app = Model.bind([shared, {"k": (Model.bind(),)}], x=shared)
    *callees, ingress = graph.flatten(app, lambda name: DeploymentHandle(name, "app"))
    first, second = DeploymentHandle("Model", "app"), DeploymentHandle("Model_1", "app")
    assert [one.name for one in (*callees, ingress)] == ["Model", "Model_1", "Model_2"]
    assert (ingress.args, ingress.kwargs) == (([first, {"k": (second,)}],), {"x": first})


class Recording:
    def record_routing_stats(self): ...


@pytest.mark.parametrize(
    ("misuse", "kind", "text"),
    [
        (Model, RuntimeError, r"Model.bind\(...\)"),
        (lambda: serve.deployment(num_replicas=0), ValueError, "num_replicas"),
        (lambda: serve.deployment(name="a#b"), ValueError, "name"),
        (lambda: serve.deployment(num_replica=2), TypeError, "Did you mean 'num_replicas'"),
        (lambda: serve.deployment(Model), TypeError, "a class or a function"),
        (lambda: serve.deployment(route_prefix="/a"), TypeError, "give it to serve.run"),
        (lambda: Model.options(placement_group_bundles=[{}]), TypeError, "no option 'placement"),
        (lambda: Model.options(autoscaling_config={"policy": "a:b"}), ValueError, "a mapping"),
        (lambda: Model.options(ray_actor_options={"label_selector": "a"}), TypeError, "no option"),
        (lambda: serve.deployment(Recording), ValueError, "no 'record_routing_stats'"),
        (lambda: serve.ingress(print)(Model.func_or_class), ValueError, "has a __call__"),
        (lambda: serve.ingress(print)(Model), ValueError, "under @serve.deployment"),
        (lambda: serve.start(http_options={"middlewares": [1]}), TypeError, "no option"),
        (lambda: serve.run(Model), TypeError, r"write Model.bind\(\)"),
        (lambda: serve.run(Model.bind(), name=""), RayServeException, "name"),
        (lambda: serve.run(Model.bind(), route_prefix="/a/"), ValueError, "route_prefix"),
        (lambda: serve.run(Model.bind(i for i in "")), TypeError, "cannot be serialised"),
        (lambda: serve.get_app_handle("a"), RayServeException, "no miniserve instance"),
    ],
)
def test_misuse_is_refused_by_name_before_anything_starts(misuse, kind, text):
    with pytest.raises(kind, match=text):
        misuse()
    assert serve.status().proxies == {}


@pytest.mark.parametrize(
    ("module", "name", "absent"),
    [
        ("miniserve", "task_consumer", "task_consumer"),
        ("miniserve.exceptions", "ReplicaUnavailableError", "ReplicaUnavailableError"),
    ],
)
def test_importing_an_absent_name_says_what_to_do_instead(module, name, absent):
    with pytest.raises(ImportError) as raised:
        exec(f"from {module} import {name}")
    assert repr(absent) in str(raised.value) and ADVICE[absent] in str(raised.value)


def test_with_nothing_running_status_is_empty_and_removal_is_fine():
    serve.delete("anything")
    serve.shutdown()
    assert serve.status().applications == {}
