"""The parts of Ray Serve's API that miniserve lacks, with what to do instead."""

_GROUPS = {
    "serve over HTTP, or call through a handle": (
        "grpc_options gRPCOptions gRPCStatusError grpc_servicer_functions"
    ),
    "arguments and results are always pickled": (
        "request_serialization response_serialization _by_reference"
    ),
    "run the model in a deployment of your own, and stream from a generator": (
        "llm LLMConfig build_openai_app build_llm_deployment"
    ),
    "run the queue's consumer as its own process, and call a handle from it": (
        "task_consumer task_handler TaskProcessorConfig CeleryAdapterConfig"
    ),
    "bind another deployment and call it through its handle": (
        "get_deployment_actor get_deployment_actor_context"
    ),
    "logs carry a request id; add tracing as ASGI middleware": "tracing_config get_trace_context",
    "the controller needs no tuning": "controller_options",
    "call `await asyncio.to_thread(serve.shutdown)`": "shutdown_async",
    "the router chooses the replica; multiplexed_model_id keeps related calls together": (
        "broadcast choose_replica dispatch session_id ReplicaUnavailableError RequestRouterConfig"
    ),
    "replicas are alike; replica_tag tells them apart": "rank world_size",
    "tune the target or the adaptive policy": "AutoscalingPolicy AutoscalingContext",
    "publish it with miniserve.metrics": (
        "record_routing_stats record_replica_metadata record_autoscaling_stats"
    ),
    "`miniserve scale` and its route work on any application": "external_scaler_enabled",
}
ADVICE = {name: advice for advice, names in _GROUPS.items() for name in names.split()}


def refusal(name: str) -> str:
    return f"miniserve has no {name!r}: {ADVICE[name]}."


def missing(module: str, name: str) -> Exception:
    """The error for a module's `__getattr__`."""
    if name in ADVICE:
        # `from ... import` would replace an AttributeError's text with its own.
        return ImportError(refusal(name))
    return AttributeError(f"module {module!r} has no attribute {name!r}")


def refuse_keywords(function: str, keywords: dict[str, object]) -> None:
    for name in keywords:
        unknown = f"{function}() got an unexpected keyword argument {name!r}"
        raise TypeError(refusal(name) if name in ADVICE else unknown)
