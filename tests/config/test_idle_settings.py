"""A setting of Ray Serve that asks for nothing is accepted, and one that asks for more is not."""

import pytest

import miniserve as serve
from miniserve._unsupported import UNSUPPORTED
from miniserve.api.describe import describe
from miniserve.config import DeploymentConfig, LoggingConfig, RuntimeEnv, ServeConfig
from miniserve.config.base import Options
from miniserve.config.yaml_file import read_options
from miniserve.exceptions import ConfigError
from miniserve.handle import DeploymentHandle

# Other tests may have imported `miniserve.llm`, whose groups have required options of their own.
GROUPS = [
    group
    for group in Options.__subclasses__()
    if group.unsupported and group.__module__.startswith("miniserve.config")
]
REQUIRED = {"applications": [], "import_path": "main:app"}

# Every key that Ray Serve's `serve build`, or its status, writes with a default value.
BUILT_BY_RAY = """
proxy_location: EveryNode
http_options: {host: 127.0.0.1, port: 0, root_path: '', request_timeout_s: null}
grpc_options:
  port: 9000
  grpc_servicer_functions: []
logging_config:
  encoding: TEXT
  log_level: INFO
  logs_dir: null
  enable_access_log: true
  additional_log_standard_attrs: []
target_capacity: null
applications:
- name: app1
  route_prefix: /
  import_path: built:app
  runtime_env: {}
  args:
  external_scaler_enabled: false
  deployments:
  - name: Plain
    num_replicas: null
    max_concurrent_queries: null
    user_config: {}
    placement_group_bundles: null
    autoscaling_config:
      min_replicas: 1
      initial_replicas: null
      max_replicas: 2
      target_ongoing_requests: 2.0
      upscale_smoothing_factor: null
      aggregation_function: mean
      policy: {name: 'ray.serve.autoscaling_policy:default_autoscaling_policy'}
    ray_actor_options:
      runtime_env: {py_modules: [], env_vars: null}
      object_store_memory: null
      resources: {}
    request_router_config:
      request_router_class: ray.serve._private.request_router:PowerOfTwoChoicesRequestRouter
      request_router_kwargs: {}
      request_routing_stats_period_s: 10.0
      request_routing_stats_timeout_s: 30.0
"""


@serve.deployment(max_queued_requests=3)
def model(): ...


def required_in(group):
    return {key: value for key, value in REQUIRED.items() if key in group.model_fields}


def test_a_file_that_ray_wrote_serves_without_a_warning(instance):
    instance.write("built.py", "app = serve.deployment(lambda: 'hi', name='Plain').bind()")
    instance.run(instance.write("serve.yaml", BUILT_BY_RAY))
    assert instance.get().text == "hi"
    assert "older spelling" not in instance.launcher.output()


def test_what_asks_for_nothing_is_not_kept(tmp_path):
    (tmp_path / "serve.yaml").write_text(BUILT_BY_RAY)
    kept = read_options(tmp_path / "serve.yaml", ServeConfig).model_dump()
    assert set(kept) == {"proxy_location", "http_options", "logging_config", "applications"}
    assert "logs_dir" not in kept["logging_config"]


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
@pytest.mark.parametrize("empty", [None, "", [], {}], ids=repr)
def test_every_absent_option_may_be_null_or_empty(group, empty):
    values = required_in(group) | dict.fromkeys(group.unsupported, empty)
    assert group.parse(values).model_dump() == required_in(group)


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_every_option_that_is_not_required_may_be_null(group):
    values = dict.fromkeys([*group.model_fields, *group.renamed]) | required_in(group)
    nullable = {"route_prefix", "num_replicas"}
    for key, value in group.parse(values):
        if key not in nullable and key not in REQUIRED:
            assert value == group.model_fields[key].default


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_every_absent_option_is_refused_with_advice_if_it_asks_for_something(group):
    wish = {"grpc_servicer_functions": ["a.add"], "enabled": True}
    with pytest.raises(ConfigError) as raised:
        group.parse(required_in(group) | dict.fromkeys(group.unsupported, wish))
    assert [str(problem) for problem in raised.value.problems] == [
        f"miniserve has no option {key!r}: {advice}." for key, advice in group.unsupported.items()
    ]


@pytest.mark.parametrize(
    ("values", "refused"),
    [
        ({"target_capacity": 100}, False),
        ({"target_capacity": 101}, True),
        ({"tracing_config": {"enabled": False, "sampling_ratio": 0.5}}, False),
        ({"grpc_options": {"port": 9001, "request_timeout_s": 3}}, False),
        ({"http_options": {"num_cpus": 0, "location": "HeadOnly"}}, False),
        ({"http_options": {"location": "NoServer"}}, True),
        ({"logging_config": {"logs_dir": "/logs"}}, True),
        ({"misspelt": None}, True),
    ],
)
def test_only_rays_default_counts_as_nothing(values, refused):
    if refused:
        with pytest.raises(ConfigError):
            ServeConfig.parse(values | {"applications": []})
    else:
        assert ServeConfig.parse(values | {"applications": []}).applications == []


def test_the_decorator_and_options_take_what_asks_for_nothing():
    idle = dict.fromkeys(UNSUPPORTED["deployment"]) | {"placement_group_strategy": "PACK"}
    idle |= {"num_replicas": 2, "autoscaling_config": {}, "health_check_period_s": None}
    for made in (serve.deployment(**idle)(model.func_or_class), model.options(**idle)):
        assert (made._config.scaling, made._config.initial_count) == (None, 2)
    assert model.options(max_queued_requests=None).max_queued_requests == -1
    with pytest.raises(ConfigError, match="max_ongoing_requests should be a number, got None"):
        model.options(max_ongoing_requests=None)


def test_a_null_maximum_beside_auto_is_that_of_auto():
    values = {"num_replicas": "auto", "autoscaling_config": {"max_replicas": None}}
    assert DeploymentConfig.parse(values).scaling.max_replicas == 100


def test_the_long_form_of_pip_may_have_rays_defaults():
    pip = {"packages": ["six"], "pip_check": False, "pip_version": None}
    assert RuntimeEnv.parse({"pip": pip}).pip == ["six"]
    with pytest.raises(ConfigError, match="no settings other than its packages"):
        RuntimeEnv.parse({"pip": pip | {"pip_check": True}})


def test_a_level_may_have_any_name_that_logging_knows():
    levels = [LoggingConfig(log_level=name).log_level for name in ("WARN", "FATAL", "NOTSET")]
    assert levels == ["WARNING", "CRITICAL", 0]


def test_a_handle_takes_what_asks_for_nothing():
    handle = DeploymentHandle("model", "app")
    idle = {"_by_reference": True, "request_serialization": "cloudpickle"}
    assert handle.options(**idle, use_new_handle_api=True, _prefer_local_routing=True) == handle
    with pytest.raises(
        TypeError, match=r"no 'request_serialization'.*\n.*keyword argument 'detached'"
    ):
        handle.options(request_serialization="msgpack", detached=True)


def test_start_and_run_take_what_asks_for_nothing(instance):
    instance.script("""
        serve.start(
            detached=True,
            http_options={"port": 0, "middlewares": []},
            grpc_options={"port": 9000, "grpc_servicer_functions": []},
        )
        app = serve.deployment(lambda: "hi", name="Plain").bind()
        handle = serve.run(app, _local_testing_mode=False, external_scaler_enabled=False)
        assert handle.remote().result() == "hi"
        serve.run_many([], wait_for_applications_running=True)
    """)
    spec, _ = describe(serve.RunTarget(model.bind(), external_scaler_enabled=True))
    assert spec.has_external_scaler
