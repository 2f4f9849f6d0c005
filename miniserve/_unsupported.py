"""The names of Ray Serve's API that miniserve lacks, each with what to do instead.

A program that was written for Ray Serve gets this advice in place of a bare "unknown name".
`import miniserve` and `miniserve.exceptions` need the table, so this module imports nothing.
"""

# Advice that applies to several names.
_USE_HTTP = "serve over HTTP, or call through a handle"
_ALWAYS_PICKLED = "arguments and results are always pickled"
_OWN_LLM = "run the model in a deployment of your own, and stream from a generator"
_OWN_CONSUMER = "run the queue's consumer as its own process, and call a handle from it"
_BIND_ANOTHER = "bind another deployment and call it through its handle"
_OWN_TRACING = "logs carry a request id; add tracing as ASGI middleware"
_NO_TUNING = "the controller needs no tuning"
_ROUTER_CHOOSES = (
    "the router chooses the replica; multiplexed_model_id keeps related calls together"
)
_NO_RANKS = "replicas are alike; replica_tag tells them apart"
_TUNE_POLICY = "tune the target or the adaptive policy"
_USE_METRICS = "publish it with miniserve.metrics"
_USE_SCALE = "`miniserve scale` and its route work on any application"
_USE_PIP = "list the packages under pip"
_CLUSTER_IMAGE = "choose the image in the --cluster file"
_CUSTOM_RESOURCE = "give nodes a custom resource, and ask for that"
_ONE_PROCESS = "a replica is one process; reserve what it needs in ray_actor_options"

# Where a name is written -> the name -> the advice. "api" has the names of the Python API: modules,
# classes, functions, methods, attributes and keywords. Every other section is a group of options.
UNSUPPORTED: dict[str, dict[str, str]] = {
    "api": {
        "grpc_options": _USE_HTTP,
        "gRPCOptions": _USE_HTTP,
        "gRPCStatusError": _USE_HTTP,
        "grpc_servicer_functions": _USE_HTTP,
        "request_serialization": _ALWAYS_PICKLED,
        "response_serialization": _ALWAYS_PICKLED,
        "_by_reference": _ALWAYS_PICKLED,
        "llm": _OWN_LLM,
        "LLMConfig": _OWN_LLM,
        "build_openai_app": _OWN_LLM,
        "build_llm_deployment": _OWN_LLM,
        "task_consumer": _OWN_CONSUMER,
        "task_handler": _OWN_CONSUMER,
        "TaskProcessorConfig": _OWN_CONSUMER,
        "CeleryAdapterConfig": _OWN_CONSUMER,
        "get_deployment_actor": _BIND_ANOTHER,
        "get_deployment_actor_context": _BIND_ANOTHER,
        "tracing_config": _OWN_TRACING,
        "get_trace_context": _OWN_TRACING,
        "controller_options": _NO_TUNING,
        "shutdown_async": "call `await asyncio.to_thread(serve.shutdown)`",
        "broadcast": _ROUTER_CHOOSES,
        "choose_replica": _ROUTER_CHOOSES,
        "dispatch": _ROUTER_CHOOSES,
        "session_id": _ROUTER_CHOOSES,
        "ReplicaUnavailableError": _ROUTER_CHOOSES,
        "RequestRouterConfig": _ROUTER_CHOOSES,
        "rank": _NO_RANKS,
        "world_size": _NO_RANKS,
        "AutoscalingPolicy": _TUNE_POLICY,
        "AutoscalingContext": _TUNE_POLICY,
        "record_routing_stats": _USE_METRICS,
        "record_replica_metadata": _USE_METRICS,
        "record_autoscaling_stats": _USE_METRICS,
        "external_scaler_enabled": _USE_SCALE,
    },
    "config file": {
        "grpc_options": _USE_HTTP,
        "target_capacity": "set the replica counts themselves",
        "controller_options": _NO_TUNING,
        "tracing_config": _OWN_TRACING,
    },
    "application": {
        "autoscaling_policy": "give each deployment an autoscaling_config",
        "external_scaler_enabled": _USE_SCALE,
    },
    "deployment": {
        "route_prefix": "give it to serve.run, or to the application",
        "version": "a version is a hash of the code, so leave it out",
        "backpressure_config": "use max_queued_requests",
        "request_router_config": "requests go to the replica with the fewest in flight",
        "deployment_actors": _BIND_ANOTHER,
        "placement_group_bundles": _ONE_PROCESS,
        "placement_group_strategy": _ONE_PROCESS,
        "placement_group_bundle_label_selector": _ONE_PROCESS,
        "gang_scheduling_config": _ONE_PROCESS,
    },
    "autoscaling_config": {
        "policy": f"{_TUNE_POLICY}, and compare with `miniserve simulate`",
        "aggregation_function": "load is always the mean over look_back_period_s",
    },
    "ray_actor_options": {
        "label_selector": _CUSTOM_RESOURCE,
        "fallback_strategy": _CUSTOM_RESOURCE,
    },
    "runtime_env": {
        "py_modules": "put the modules in the app's folder, or list them under pip",
        "conda": _USE_PIP,
        "uv": _USE_PIP,
        "container": _CLUSTER_IMAGE,
        "image_uri": _CLUSTER_IMAGE,
    },
    "logging_config": {
        "logs_dir": "logs are under MINISERVE_HOME; read them with `miniserve logs`",
    },
    "http_options": {
        "middlewares": "add middleware to the app that @serve.ingress wraps",
        "num_cpus": "proxies reserve nothing",
        "location": "use proxy_location",
    },
}

ADVICE = UNSUPPORTED["api"]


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
    """Raise TypeError if `function` received extra keywords, with advice where there is some."""
    for name in keywords:
        if name in ADVICE:
            raise TypeError(refusal(name))
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
