"""The services that every gRPC server has: health, reflection, and Ray Serve's own."""

import asyncio
import base64
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.wrappers_pb2 import StringValue
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from miniserve.proxy.state import ProxyState
from miniserve.spec import GrpcSpec

_WATCH_INTERVAL_S = 0.25
_Response = health_pb2.HealthCheckResponse


class BuiltInServices:
    def __init__(self, proxy: ProxyState, spec: GrpcSpec) -> None:
        self._proxy = proxy
        self._spec = spec
        self._services = sorted({path.split("/")[1] for path in spec.methods})

    def add_to(self, server: Any) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self, server)
        handlers = {
            "ListApplications": grpc.unary_unary_rpc_method_handler(self._list_applications),
            "Healthz": grpc.unary_unary_rpc_method_handler(self._healthz),
        }
        service = grpc.method_handlers_generic_handler("ray.serve.RayServeAPIService", handlers)
        server.add_generic_rpc_handlers([service])
        if self._spec.options.enable_reflection:
            for descriptor in self._spec.descriptors:
                descriptor_pool.Default().AddSerializedFile(base64.b64decode(descriptor))
            names = [*self._services, "grpc.health.v1.Health", reflection.SERVICE_NAME]
            reflection.enable_server_reflection(names, server)

    @property
    def _is_serving(self) -> bool:
        proxy = self._proxy
        return not (proxy.is_closing or proxy.is_draining or proxy.worker.is_worker_hung)

    def _health_of(self, name: str) -> Any:
        """`name` is empty, a service's, or an application's."""
        if name and name not in self._services and name not in self._proxy.grpc_apps:
            return _Response(status=_Response.SERVICE_UNKNOWN)
        if self._is_serving and name not in self._proxy.unready_apps:
            return _Response(status=_Response.SERVING)
        return _Response(status=_Response.NOT_SERVING)

    async def Check(self, request: Any, context: Any) -> Any:
        response = self._health_of(request.service)
        if response.status == _Response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return response

    async def List(self, request: Any, context: Any) -> Any:
        names = ["", *self._services, *self._proxy.grpc_apps]
        return health_pb2.HealthListResponse(statuses={one: self._health_of(one) for one in names})

    async def Watch(self, request: Any, context: Any) -> None:
        """It ends with the drain, which it would otherwise hold up."""
        sent = None
        while True:
            response = self._health_of(request.service)
            if response != sent:
                await context.write(response)
                sent = response
            if self._proxy.is_draining:
                return
            await asyncio.sleep(_WATCH_INTERVAL_S)

    async def _list_applications(self, request: bytes, context: Any) -> bytes:
        return await self._answer_with(list(self._proxy.grpc_apps), context)

    async def _healthz(self, request: bytes, context: Any) -> bytes:
        return await self._answer_with(["success"], context)

    async def _answer_with(self, texts: list[str], context: Any) -> bytes:
        """Both responses have only strings, in field 1. So does StringValue."""
        if not self._is_serving:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The server is not serving.")
        return b"".join(StringValue(value=text).SerializeToString() for text in texts)
