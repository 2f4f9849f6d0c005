"""The names of Ray Serve's API that miniserve lacks, each with what to do instead.

A program that was written for Ray Serve gets this advice in place of a bare "unknown name". But
a setting that asks for nothing is accepted and dropped: one that is null, empty or Ray's default.

`import miniserve` and `miniserve.exceptions` need the table, so this module imports nothing.
"""

# Advice that applies to several names.
_ALWAYS_PICKLED = "arguments and results are always pickled"
_OWN_CONSUMER = "run the queue's consumer as its own process, and call a handle from it"
_BIND_ANOTHER = "bind another deployment and call it through its handle"
_NO_TUNING = "the controller needs no tuning"
_ROUTER_CHOOSES = "the router chooses the replica; session_id keeps related calls together"
_USE_METRICS = "publish it with miniserve.metrics"
_USE_PIP = "list the packages under pip"
_CLUSTER_IMAGE = "choose the image in the --cluster file"
_CUSTOM_RESOURCE = "give nodes a custom resource, and ask for that"
_ALWAYS_WAITS = "run_many always waits, so call it in a thread to go on meanwhile"
_USE_BIND = "give the constructor's arguments to bind"
_ONE_PROCESS = "a replica is one process; reserve what it needs in ray_actor_options"

# Where a name is written -> the name -> the advice. "api" has the names of the Python API: modules,
# classes, functions, methods, attributes and keywords. Every other section is a group of options.
UNSUPPORTED: dict[str, dict[str, str]] = {
    "api": {
        "request_serialization": _ALWAYS_PICKLED,
        "response_serialization": _ALWAYS_PICKLED,
        "_by_reference": _ALWAYS_PICKLED,
        "task_consumer": _OWN_CONSUMER,
        "task_handler": _OWN_CONSUMER,
        "TaskProcessorConfig": _OWN_CONSUMER,
        "CeleryAdapterConfig": _OWN_CONSUMER,
        "get_deployment_actor": _BIND_ANOTHER,
        "get_deployment_actor_context": _BIND_ANOTHER,
        "controller_options": _NO_TUNING,
        "shutdown_async": "call `await asyncio.to_thread(serve.shutdown)`",
        "choose_replica": _ROUTER_CHOOSES,
        "dispatch": _ROUTER_CHOOSES,
        "ReplicaUnavailableError": _ROUTER_CHOOSES,
        "record_routing_stats": _USE_METRICS,
        "record_replica_metadata": _USE_METRICS,
        "_local_testing_mode": "test with miniserve.testing.TestClient",
        "dedicated_cpu": _NO_TUNING,
        "wait_for_ingress_deployment_creation": _ALWAYS_WAITS,
        "wait_for_applications_running": _ALWAYS_WAITS,
    },
    "config file": {
        "controller_options": _NO_TUNING,
    },
    "deployment": {
        "route_prefix": "give it to serve.run, or to the application",
        "version": "a version is a hash of the code, so leave it out",
        "request_router_config": (
            "only the consistent-hash and prefix routers are accepted, and x-session-id "
            "keeps related requests on one replica"
        ),
        "deployment_actors": _BIND_ANOTHER,
        "placement_group_bundles": _ONE_PROCESS,
        "placement_group_strategy": _ONE_PROCESS,
        "placement_group_bundle_label_selector": _ONE_PROCESS,
        "gang_scheduling_config": _ONE_PROCESS,
        "is_driver_deployment": "set num_replicas, with max_replicas_per_node=1",
        "init_args": _USE_BIND,
        "init_kwargs": _USE_BIND,
        "func_or_class": "put @serve.deployment on the other class or function",
    },
    "ray_actor_options": {
        "label_selector": _CUSTOM_RESOURCE,
        "fallback_strategy": _CUSTOM_RESOURCE,
        "object_store_memory": "there is no object store, so reserve memory",
    },
    "runtime_env": {
        "conda": _USE_PIP,
        "uv": _USE_PIP,
        "container": _CLUSTER_IMAGE,
        "image_uri": _CLUSTER_IMAGE,
        "py_executable": "start the node with that Python",
        "worker_process_setup_hook": "call the function at the top of the app's module",
        "config": "an environment is set up when a replica first needs it, within fixed limits",
        "java_jars": "replicas run only Python",
        "nsight": "start the node under the profiler",
    },
    "logging_config": {
        "logs_dir": "logs are under MINISERVE_HOME; read them with `miniserve logs`",
    },
    "http_options": {
        "middlewares": "add middleware to the app that @serve.ingress wraps",
        "num_cpus": "proxies reserve nothing",
        "location": "use proxy_location",
        "root_url": "use root_path",
    },
}

ADVICE = UNSUPPORTED["api"]

_DEFAULT_POLICY = "ray.serve.autoscaling_policy:default_autoscaling_policy"
_DEFAULT_ROUTER = "ray.serve._private.request_router:PowerOfTwoChoicesRequestRouter"
_AFFINITY_ROUTERS = ("ConsistentHashRouter", "PrefixCacheAffinityRouter")
_DEFAULT_PIP_OPTIONS = ["--disable-pip-version-check", "--no-cache-dir"]
_POLICY_DEFAULTS: list[object] = [
    _DEFAULT_POLICY,
    {"name": _DEFAULT_POLICY, "policy_function": _DEFAULT_POLICY},
]

# For each setting, the values that ask for nothing, besides null and empty ones. A dict has the
# defaults of a group, and matches any part of that group.
_IDLE_VALUES: dict[str, list[object]] = {
    "_by_reference": [True],
    "_local_testing_mode": [False],
    "_policy": _POLICY_DEFAULTS,
    "aggregation_function": ["mean"],
    "autoscaling_policy": _POLICY_DEFAULTS,
    "config": [{"setup_timeout_seconds": 600, "eager_install": True}],
    "dedicated_cpu": [False],
    "external_scaler_enabled": [False],
    "is_driver_deployment": [False],
    "location": ["HeadOnly", "EveryNode"],  # Ray's default, and ours.
    "num_cpus": [0],
    "object_store_memory": [0],
    "pip": [{"pip_check": False, "pip_install_options": _DEFAULT_PIP_OPTIONS}],
    "placement_group_strategy": ["PACK"],
    "policy": _POLICY_DEFAULTS,
    "request_router_config": [
        {
            "request_router_class": _DEFAULT_ROUTER,
            "request_routing_stats_period_s": 10,
            "request_routing_stats_timeout_s": 30,
            "initial_backoff_s": 0.025,
            "backoff_multiplier": 2,
            "max_backoff_s": 0.5,
        }
    ],
    "request_serialization": ["cloudpickle"],
    "response_serialization": ["cloudpickle"],
    "wait_for_applications_running": [True],
    "wait_for_ingress_deployment_creation": [True],
}

# Groups whose other options have no effect until this one is set. For example, Ray Serve opens no
# gRPC port until it has a servicer.
_SWITCHES = {"grpc_options": "grpc_servicer_functions"}

# The further keywords that each function has in Ray Serve.
_RAY_KEYWORDS = {
    "start": ("controller_options", "dedicated_cpu"),
    "run": ("_local_testing_mode",),
    "run_many": (
        "_local_testing_mode",
        "wait_for_applications_running",
        "wait_for_ingress_deployment_creation",
    ),
    "options": ("_by_reference", "request_serialization", "response_serialization"),
}
# Keywords that are accepted with any value. Ray Serve itself ignores `detached` and
# `use_new_handle_api`, and our routers always prefer a replica on their own node.
_IGNORED_KEYWORDS = {
    "start": ("detached",),
    "options": ("use_new_handle_api", "_prefer_local_routing"),
}


def asks_for_nothing(name: str, value: object) -> bool:
    """True if Ray Serve does the same with this value of a setting as without the setting."""
    if _is_empty(value):
        return True
    if isinstance(value, dict) and str(value.get("request_router_class")).endswith(
        _AFFINITY_ROUTERS
    ):
        return True  # Sessions are always on, and do the work of these routers.
    if name in _SWITCHES and isinstance(value, dict):
        return not value.get(_SWITCHES[name])
    return any(_matches(value, idle) for idle in _IDLE_VALUES.get(name, ()))


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | bytes | list | tuple | dict) and not value)


def _matches(value: object, idle: object) -> bool:
    if isinstance(value, dict) and isinstance(idle, dict):
        return all(_is_empty(item) or _matches(item, idle.get(key)) for key, item in value.items())
    return isinstance(value, str | int | float | list) and value == idle


def refusal(name: str) -> str:
    """The error message for a name that is in `ADVICE`."""
    return f"miniserve has no {name!r}: {ADVICE[name]}."


def missing_name_error(module: str, name: str) -> Exception:
    """The error for a module's `__getattr__` to raise."""
    if name in ADVICE:
        # `from ... import` would replace an AttributeError's text with its own.
        return ImportError(refusal(name))
    return AttributeError(f"module {module!r} has no attribute {name!r}")


def refuse_keywords(function: str, keywords: dict[str, object]) -> None:
    """Raise TypeError for the extra keywords of `function`, unless they ask for nothing."""
    messages = []
    for name, value in keywords.items():
        if name in _IGNORED_KEYWORDS.get(function, ()):
            continue
        if name in _RAY_KEYWORDS[function] and asks_for_nothing(name, value):
            continue
        if name in ADVICE:
            messages.append(refusal(name))
        else:
            messages.append(f"{function}() got an unexpected keyword argument {name!r}")
    if messages:
        raise TypeError("\n".join(messages))
