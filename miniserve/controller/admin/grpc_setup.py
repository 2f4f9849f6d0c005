"""Checking a deploy's `grpc_options`, and turning them into what the gRPC servers need."""

import contextlib
import importlib.util
import os
import socket
import ssl
from collections.abc import Sequence
from typing import Any

import anyio

from miniserve.app.snapshot.capture import resolve_path
from miniserve.config import ProxyLocation, gRPCOptions
from miniserve.controller.admin.builds import Builds
from miniserve.controller.cluster import Cluster
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home
from miniserve.spec import AppSpec, GrpcSpec, Source
from miniserve.wire.messages import CallInApp

_MODULES = ("grpc", "grpc_health", "grpc_reflection")
_TLS_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
_LISTEN_TIMEOUT_S = 30
_POLL_S = 0.05


class GrpcSetup:
    def __init__(self, cluster: Cluster, builds: Builds) -> None:
        self._cluster = cluster
        self._builds = builds

    async def prepare(
        self, options: gRPCOptions, apps: Sequence[AppSpec], folders: Sequence[str]
    ) -> GrpcSpec | None:
        """Raises ConfigError. None if the options name no service."""
        if not options.grpc_servicer_functions:
            return None
        if not all(map(importlib.util.find_spec, _MODULES)):
            advice = 'In a clone of miniserve, on each node: pip install ".[grpc]"'
            raise ConfigError(f"grpc_options needs the `grpc` extra. {advice}", ["grpc_options"])
        settings = self._cluster.settings
        folders = [*folders, *settings.config_folders, settings.cwd]
        options = _with_checked_tls(options, folders)
        options = options.with_overrides({"port": self._check_port(options)})

        sources = [app.deployments[-1].source for app in apps]
        sources.append(Source(folder=folders[0], cwd=settings.cwd, sys_path=folders))
        methods = {}
        descriptors = []
        for function in options.grpc_servicer_functions:
            found = await self._read_services(function, sources)
            methods.update(found["methods"])
            descriptors += found["descriptors"]
        unique = list(dict.fromkeys(descriptors))
        return GrpcSpec(options=options, methods=methods, descriptors=unique)

    async def _read_services(self, function: str, sources: list[Source]) -> Any:
        """Try each application's code, and then the head's disk."""
        entry = "miniserve.grpc.services:ServiceReader"
        errors = []
        for source in sources:
            try:
                question = CallInApp(app="", source=source, entry=entry, argument=function)
                return await self._builds.call_in_app(question)
            except MiniserveError as error:
                errors.append(error)
        path = ["grpc_options", "grpc_servicer_functions"]
        raise ConfigError(f"the servicer function {function} cannot be loaded: {errors[0]}", path)

    def _host(self, options: gRPCOptions) -> str:
        return options.host or self._cluster.settings.http_options.host

    def _check_port(self, options: gRPCOptions) -> int:
        """Return the port, which is a free one in place of 0."""
        running = self._cluster.record.grpc
        if running is not None and options.port in (0, running.options.port):
            return running.options.port
        host = self._host(options)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.create_server((host, options.port), family=family) as probe:
                port: int = probe.getsockname()[1]
                return port
        except OSError as error:
            message = (
                f"gRPC cannot listen on {host}:{options.port}: {os.strerror(error.errno or 0)}."
            )
            raise ConfigError(message, ["grpc_options", "port"]) from None

    async def wait_until_listening(self, spec: GrpcSpec) -> list[str]:
        """So that a client can connect as soon as the deploy has returned. Gives any warning."""
        if self._cluster.settings.proxy_location == ProxyLocation.Disabled:
            return ["proxy_location is Disabled, so no gRPC server runs."]
        host = home.connectable(self._host(spec.options))
        with anyio.move_on_after(_LISTEN_TIMEOUT_S):
            while True:
                with contextlib.suppress(OSError):
                    await (await anyio.connect_tcp(host, spec.options.port)).aclose()
                    return []
                await anyio.sleep(_POLL_S)
        return ["the gRPC server is not listening. `miniserve logs proxy` says why."]


def _with_checked_tls(options: gRPCOptions, folders: Sequence[str]) -> gRPCOptions:
    paths = {
        name: resolve_path(getattr(options, name), folders)
        for name in _TLS_FILES
        if getattr(options, name)
    }
    if not paths:
        return options
    if "ssl_certfile" not in paths:
        raise ConfigError(
            "gRPC's ssl_keyfile and ssl_ca_certs need ssl_certfile.", ["grpc_options"]
        )
    try:
        context = ssl.create_default_context(
            ssl.Purpose.CLIENT_AUTH, cafile=paths.get("ssl_ca_certs")
        )
        context.load_cert_chain(paths["ssl_certfile"], paths.get("ssl_keyfile"), password="")
    except OSError as error:
        message = f"gRPC's TLS files cannot be loaded ({', '.join(paths.values())}): {error}"
        raise ConfigError(message, ["grpc_options"]) from None
    return options.with_overrides(paths)
