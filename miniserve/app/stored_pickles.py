"""Loading the pickles that `serve.run` stored, including those of earlier releases.

A pickle refers to a function or class by its module and name. When one of miniserve's own moves or
is renamed, add it to `MOVED`, or stored applications that use it cannot start after an upgrade.
"""

import importlib
import io
import pickle
import pkgutil
from types import ModuleType
from typing import Any

MOVED = {
    "miniserve._batcher:Batching": "miniserve.api.batch_queue:Batching",
    "miniserve._batcher:END": "miniserve.api.batch_queue:END",
    "miniserve._deployment:Application": "miniserve.app.deployment:Application",
    "miniserve._deployment:Deployment": "miniserve.app.deployment:Deployment",
    "miniserve._deployment:deployment": "miniserve.api.deployment:deployment",
    "miniserve._ingress:ingress": "miniserve.api.ingress:ingress",
    "miniserve._options:Options._only_what_was_set": (
        "miniserve.config.base:Options._only_what_was_set"
    ),
    "miniserve._options:_mend_bounds": "miniserve.config.base:_use_standard_bounds",
    "miniserve.api:ApplicationStatus": "miniserve.api.status:ApplicationStatus",
    "miniserve.api:DeploymentStatus": "miniserve.api.status:DeploymentStatus",
    "miniserve.api:RunTarget": "miniserve.api.describe:RunTarget",
    "miniserve.api:ServeStatus": "miniserve.api.status:ServeStatus",
    "miniserve.api:Status": "miniserve.api.status:Status",
    "miniserve.api:delete": "miniserve.api.run:delete",
    "miniserve.api:get_app_handle": "miniserve.api.handles:get_app_handle",
    "miniserve.api:get_deployment_handle": "miniserve.api.handles:get_deployment_handle",
    "miniserve.api:run": "miniserve.api.run:run",
    "miniserve.api:run_many": "miniserve.api.run:run_many",
    "miniserve.api:shutdown": "miniserve.api.run:shutdown",
    "miniserve.api:start": "miniserve.api.run:start",
    "miniserve.api:status": "miniserve.api.status:status",
    "miniserve.batching:_count": "miniserve.api.batch:_validate_count",
    "miniserve.batching:_wait": "miniserve.api.batch:_validate_wait",
    "miniserve.batching:batch": "miniserve.api.batch:batch",
    "miniserve.config:AutoscalingConfig._agree": (
        "miniserve.config:AutoscalingConfig._check_consistency"
    ),
    "miniserve.config:HTTPOptions._agree": "miniserve.config:HTTPOptions._check_consistency",
    "miniserve.multiplex:_get": "miniserve.api.multiplex:_get_model",
    "miniserve.multiplex:get_multiplexed_model_id": (
        "miniserve.api.multiplex:get_multiplexed_model_id"
    ),
    "miniserve.multiplex:multiplexed": "miniserve.api.multiplex:multiplexed",
}
"""From the `module:name` that a release wrote to the `module:name` that it has today."""


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return _import_module
        moved_to = MOVED.get(f"{module}:{name}")
        if moved_to is not None:
            return pkgutil.resolve_name(moved_to)
        return super().find_class(module, name)


def _import_module(name: str) -> ModuleType | None:
    """Import a module that a pickle lists. None if it was a private module of an earlier release.

    cloudpickle guesses which submodules a function needs from the names in its code. A method that
    uses both `serve` and `self.client` therefore lists `miniserve.client`, and never uses it.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if name.startswith("miniserve."):
            return None
        raise
