"""Finding what generated `add_..._to_server` functions serve. This runs in an app's environment."""

import base64
from typing import Any
from unittest.mock import Mock

from miniserve.app.importing import find_target
from miniserve.exceptions import ConfigError
from miniserve.spec import GrpcMethod


class ServiceReader:
    def __init__(self, setup: None) -> None:
        """The entry of a `CallInApp`."""

    def __call__(self, import_path: str) -> dict[str, Any]:
        """The `methods` and the `descriptors` of a GrpcSpec."""
        path, register = find_target(import_path)
        if not callable(register):
            raise ConfigError(f"{path} is not a function.")
        from google.protobuf import descriptor_pool

        server = Mock()
        register(Mock(), server)
        calls = server.add_generic_rpc_handlers.call_args_list
        names = [handler.service_name() for call in calls for handler in call.args[0]]
        if not names:
            raise ConfigError(f"{path} adds no service. Name an add_..._to_server function.")

        methods = {}
        files: dict[str, str] = {}
        for service in map(descriptor_pool.Default().FindServiceByName, names):
            _add_file(service.file, files)
            for method in service.methods:
                methods[f"/{service.full_name}/{method.name}"] = GrpcMethod(
                    request_type=method.input_type.full_name,
                    module=path.partition(":")[0],
                    takes_stream=method.client_streaming,
                    gives_stream=method.server_streaming,
                ).model_dump()
        return {"methods": methods, "descriptors": list(files.values())}


def _add_file(file: Any, files: dict[str, str]) -> None:
    if file.name not in files:
        for dependency in file.dependencies:
            _add_file(dependency, files)
        files[file.name] = base64.b64encode(file.serialized_pb).decode()
