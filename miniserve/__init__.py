"""A small, fast serving framework with Ray Serve's API.

    import miniserve as serve

    @serve.deployment
    def hello():
        return "Hello"

    serve.run(hello.bind(), blocking=True)

Each public name is imported at its first use, so that the command line starts without loading
pydantic or asyncio. Type checkers and editors see ordinary imports.
"""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# A new public name goes here, in the imports for type checkers, and in `__all__`.
_DEFINED_IN = {
    "Application": "miniserve.app.deployment",
    "Deployment": "miniserve.app.deployment",
    "HTTPOptions": "miniserve.config",
    "RunTarget": "miniserve.api.describe",
    "TracingConfig": "miniserve.config",
    "batch": "miniserve.api.batch",
    "command": "miniserve.engines.deployment",
    "delete": "miniserve.api.run",
    "deployment": "miniserve.api.deployment",
    "get_app_handle": "miniserve.api.handles",
    "get_deployment_handle": "miniserve.api.handles",
    "get_multiplexed_model_id": "miniserve.api.multiplex",
    "get_replica_context": "miniserve._context",
    "get_trace_context": "miniserve._context",
    "ingress": "miniserve.api.ingress",
    "multiplexed": "miniserve.api.multiplex",
    "run": "miniserve.api.run",
    "run_many": "miniserve.api.run",
    "shutdown": "miniserve.api.run",
    "start": "miniserve.api.run",
    "status": "miniserve.api.status",
}
_SUBMODULES = (
    "autoscaling_policy",
    "grpc_util",
    "config",
    "exceptions",
    "handle",
    "metrics",
    "schema",
    "testing",
)

if TYPE_CHECKING:
    from miniserve import config, exceptions, handle, metrics, schema, testing
    from miniserve._context import get_replica_context, get_trace_context
    from miniserve.api.batch import batch
    from miniserve.api.deployment import deployment
    from miniserve.api.describe import RunTarget
    from miniserve.api.handles import get_app_handle, get_deployment_handle
    from miniserve.api.ingress import ingress
    from miniserve.api.multiplex import get_multiplexed_model_id, multiplexed
    from miniserve.api.run import delete, run, run_many, shutdown, start
    from miniserve.api.status import status
    from miniserve.app.deployment import Application, Deployment
    from miniserve.config import HTTPOptions, TracingConfig
    from miniserve.engines.deployment import command
else:

    def __getattr__(name: str) -> Any:
        if name == "serve":  # So that `from ray import serve` needs only one word changed.
            return importlib.import_module(__name__)
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _DEFINED_IN:
            value = getattr(importlib.import_module(_DEFINED_IN[name]), name)
            globals()[name] = value  # The next use finds it without calling this function.
            return value
        from miniserve._unsupported import missing_name_error

        raise missing_name_error(__name__, name)

    def __dir__() -> list[str]:
        return __all__


def _import_starlette_module(name: str) -> ModuleType:
    """Let a program write `starlette.requests.Request` after a bare `import starlette`.

    Importing Ray Serve loads these modules. Loading them here would slow down every command.
    """
    if name.startswith("_") or importlib.util.find_spec(f"starlette.{name}") is None:
        raise AttributeError(f"module 'starlette' has no attribute {name!r}")
    return importlib.import_module(f"starlette.{name}")


if importlib.util.find_spec("starlette"):  # A Python that only starts a process may lack it.
    vars(importlib.import_module("starlette")).setdefault("__getattr__", _import_starlette_module)


__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "RunTarget",
    "TracingConfig",
    "batch",
    "command",
    "config",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "get_trace_context",
    "handle",
    "ingress",
    "metrics",
    "multiplexed",
    "run",
    "run_many",
    "schema",
    "shutdown",
    "start",
    "status",
    "testing",
]
