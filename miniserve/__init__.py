"""A small, fast serving framework with Ray Serve's API: `import miniserve as serve`."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the command line starts without pydantic or asyncio.
_HOMES = {
    "api.run": ("delete", "run", "run_many", "shutdown", "start"),
    "api.describe": ("RunTarget",),
    "api.handles": ("get_app_handle", "get_deployment_handle"),
    "api.status": ("status",),
    "api.deployment": ("deployment",),
    "app.deployment": ("Application", "Deployment"),
    "api.ingress": ("ingress",),
    "_context": ("get_replica_context",),
    "api.batch": ("batch",),
    "api.multiplex": ("get_multiplexed_model_id", "multiplexed"),
    "config": ("HTTPOptions",),
}
_SUBMODULES = ("config", "exceptions", "handle", "metrics", "testing")

if TYPE_CHECKING:
    from miniserve import config, exceptions, handle, metrics, testing
    from miniserve._context import get_replica_context
    from miniserve.api.batch import batch
    from miniserve.api.deployment import deployment
    from miniserve.api.describe import RunTarget
    from miniserve.api.handles import get_app_handle, get_deployment_handle
    from miniserve.api.ingress import ingress
    from miniserve.api.multiplex import get_multiplexed_model_id, multiplexed
    from miniserve.api.run import delete, run, run_many, shutdown, start
    from miniserve.api.status import status
    from miniserve.app.deployment import Application, Deployment
    from miniserve.config import HTTPOptions
else:

    def __getattr__(name: str) -> Any:
        if name == "serve":  # So that `from ray import serve` needs only one word changed.
            return importlib.import_module(__name__)
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        from miniserve._unsupported import missing_name_error

        raise missing_name_error(__name__, name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "RunTarget",
    "batch",
    "config",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "handle",
    "ingress",
    "metrics",
    "multiplexed",
    "run",
    "run_many",
    "shutdown",
    "start",
    "status",
    "testing",
]
