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
    # A public name maps to its public location, which stays valid when its definition moves again.
    "miniserve._deployment:Application": "miniserve:Application",
    "miniserve._deployment:Deployment": "miniserve:Deployment",
    "miniserve._deployment:deployment": "miniserve:deployment",
    "miniserve._ingress:ingress": "miniserve:ingress",
    "miniserve.api:RunTarget": "miniserve:RunTarget",
    "miniserve.api:delete": "miniserve:delete",
    "miniserve.api:get_app_handle": "miniserve:get_app_handle",
    "miniserve.api:get_deployment_handle": "miniserve:get_deployment_handle",
    "miniserve.api:run": "miniserve:run",
    "miniserve.api:run_many": "miniserve:run_many",
    "miniserve.api:shutdown": "miniserve:shutdown",
    "miniserve.api:start": "miniserve:start",
    "miniserve.api:status": "miniserve:status",
    "miniserve.batching:batch": "miniserve:batch",
    "miniserve.multiplex:get_multiplexed_model_id": "miniserve:get_multiplexed_model_id",
    "miniserve.multiplex:multiplexed": "miniserve:multiplexed",
    # The types that `serve.status` returns.
    "miniserve.api:ApplicationStatus": "miniserve.schema:ApplicationStatusOverview",
    "miniserve.api:DeploymentStatus": "miniserve.schema:DeploymentStatusOverview",
    "miniserve.api:ServeStatus": "miniserve.schema:ServeStatus",
    "miniserve.api:Status": "miniserve.api.status:Status",
    # What the stored bytecode of a batched or a multiplexed function uses.
    "miniserve._batcher:Batching": "miniserve.api.batch_queue:Batching",
    "miniserve._batcher:END": "miniserve.api.batch_queue:END",
    "miniserve.batching:_count": "miniserve.api.batch:_validate_count",
    "miniserve.batching:_wait": "miniserve.api.batch:_validate_wait",
    "miniserve.multiplex:_get": "miniserve.api.multiplex:_get_model",
    # The validators and serialisers in the pickled schema of a config class.
    "miniserve._options:Options._only_what_was_set": (
        "miniserve.config.base:Options._only_what_was_set"
    ),
    "miniserve._options:_mend_bounds": "miniserve.config.base:_use_standard_bounds",
    "miniserve.config:AutoscalingConfig._agree": (
        "miniserve.config:AutoscalingConfig._check_consistency"
    ),
    "miniserve.config:HTTPOptions._agree": "miniserve.config:HTTPOptions._check_consistency",
}
"""From the `module:name` that a release wrote to the `module:name` that it has today."""


def loads(data: bytes) -> Any:
    """Like `pickle.loads`, but it also finds the names in `MOVED`."""
    return Unpickler(io.BytesIO(data)).load()


class Unpickler(pickle.Unpickler):
    """Looks up each name of a pickle in `MOVED` before it imports it."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}:{name}"
        if path == "cloudpickle.cloudpickle:subimport":
            return _import_module
        if path in MOVED:
            return pkgutil.resolve_name(MOVED[path])
        # A method has a dotted name, such as `Deployment.bind`, and moves with its class.
        class_name, _, member = name.partition(".")
        class_path = f"{module}:{class_name}"
        if class_path in MOVED:
            return pkgutil.resolve_name(f"{MOVED[class_path]}.{member}")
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
