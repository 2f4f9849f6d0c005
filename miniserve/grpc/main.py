"""The gRPC server's process. Its worker starts, watches and drains it as it does a proxy."""

import asyncio
import socket
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

import anyio
import grpc
import uvloop

from miniserve import tracing
from miniserve.config import gRPCOptions
from miniserve.exceptions import ReplicaDiedError
from miniserve.grpc.built_in import BuiltInServices
from miniserve.grpc.serving import MethodHandler
from miniserve.instance import child
from miniserve.instance.settings import NodeSettings
from miniserve.proxy.state import ProxyState
from miniserve.spec import GrpcSpec
from miniserve.wire.messages import DrainProxy, Message

_CLOSE_POLL_S = 0.05
# Clients that have stopped reading get this long after the last call has ended.
_CLOSE_TIMEOUT_S = 5


def main(parent: socket.socket) -> NoReturn:
    launch = child.start_up(parent)
    assert launch.grpc is not None
    tracer = tracing.start(launch.settings, "grpc")
    uvloop.run(_serve(launch.settings, launch.grpc, parent))
    if tracer is not None:
        tracer.flush()
    child.exit_now(0)


async def _serve(settings: NodeSettings, spec: GrpcSpec, parent: socket.socket) -> None:
    proxy = ProxyState(settings)
    has_routes = anyio.Event()
    should_close = anyio.Event()
    proxy.on_first_prefixes.append(has_routes.set)

    def handle_message(message: Message) -> None:
        if isinstance(message, DrainProxy):
            proxy.begin_draining()
            if message.close:
                has_routes.set()
                should_close.set()

    await proxy.worker.open(parent, handle_message)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(proxy.router.run)
        await has_routes.wait()
        server = _create_server(proxy, spec, spec.options.host or settings.http_options.host)
        await server.start()
        await should_close.wait()
        await _finish_calls(proxy, server, settings.drain_timeout_s)
        if proxy.access_log:
            proxy.access_log.flush()
        tasks.cancel_scope.cancel()


def _create_server(proxy: ProxyState, spec: GrpcSpec, host: str) -> Any:
    limits = [("grpc.max_receive_message_length", min(proxy.options.max_body_bytes, 2**31 - 1))]
    server = grpc.aio.server(options=limits)
    services: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for path in spec.methods:
        _, service, name = path.split("/")
        services[service][name] = MethodHandler(proxy, spec, path).for_grpc()
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    )
    BuiltInServices(proxy, spec).add_to(server)

    address = f"[{host}]" if ":" in host else host
    if spec.options.ssl_certfile:
        server.add_secure_port(f"{address}:{spec.options.port}", _credentials(spec.options))
    else:
        server.add_insecure_port(f"{address}:{spec.options.port}")
    return server


def _credentials(options: gRPCOptions) -> Any:
    assert options.ssl_certfile is not None
    chain = Path(options.ssl_certfile).read_bytes()
    key = Path(options.ssl_keyfile or options.ssl_certfile).read_bytes()
    authority = Path(options.ssl_ca_certs).read_bytes() if options.ssl_ca_certs else None
    return grpc.ssl_server_credentials([(key, chain)], authority, authority is not None)


async def _finish_calls(proxy: ProxyState, server: Any, longest_s: float) -> None:
    """Tell clients to go away, and give each call its deployment's graceful_shutdown_timeout_s."""
    began_at = anyio.current_time()
    deadline = began_at + _CLOSE_TIMEOUT_S
    overdue = ReplicaDiedError("The server has stopped, and the call did not end in time.")
    stopping = asyncio.create_task(server.stop(longest_s))
    while not stopping.done() and anyio.current_time() < deadline:
        await asyncio.wait([stopping], timeout=_CLOSE_POLL_S)
        if proxy.router.finish_calls(anyio.current_time() - began_at, overdue):
            deadline = anyio.current_time() + _CLOSE_TIMEOUT_S
    await server.stop(None)
