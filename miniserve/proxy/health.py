"""The paths that a proxy answers by itself, for load balancers and for Kubernetes.

    /-/healthz              200 while this node works, whatever state the applications are in
    /-/readyz               200 if, as well, every application with a route prefix can serve
    /-/readyz?app=NAME      the same for only this application
    /-/readyz?once          like /-/healthz from the first time that some application could serve
    /-/routes               the route prefixes

The last kind of readiness suits a load balancer in front of several applications. With the others,
one application that is starting would take every node out of service.
"""

from typing import NamedTuple
from urllib.parse import parse_qs

import orjson

from miniserve.proxy.prefixes import PrefixEntry, PrefixTable
from miniserve.proxy.state import ProxyState
from miniserve.wire.frames import Headers
from miniserve.wire.responses import JSON, TEXT

_HEALTH_PATH = b"/-/healthz"
_READY_PATH = b"/-/readyz"
_ROUTES_PATH = b"/-/routes"
BUILTIN_PATHS = {_HEALTH_PATH, _READY_PATH, _ROUTES_PATH}


class Success(NamedTuple):
    headers: Headers
    body: bytes


def answer(proxy: ProxyState, path_and_query: bytes) -> Success | str:
    """The response to one of BUILTIN_PATHS, or else the reason for a 503."""
    path, _, query = path_and_query.partition(b"?")
    if proxy.prefixes is None:
        return "The server is starting."
    if proxy.is_closing or proxy.is_draining:
        return "The server is shutting down."
    if path == _ROUTES_PATH:
        routes = {entry.route_prefix: entry.app_name for entry in proxy.prefixes.entries}
        return Success(JSON, orjson.dumps(routes))
    if proxy.worker.is_worker_hung:
        return "The node's worker hangs."
    if path == _READY_PATH:
        unready = _find_unready(proxy, proxy.prefixes, query.decode("latin-1"))
        if unready:
            return f"These applications cannot serve: {', '.join(sorted(unready))}."
    return Success(TEXT, b"success")


def _find_unready(proxy: ProxyState, prefixes: PrefixTable, query: str) -> set[str]:
    unready = {*proxy.unready_apps, *proxy.awaited_apps}
    unready.update(entry.app_name for entry in prefixes.entries if not _is_in_reach(proxy, entry))
    ready = {entry.app_name for entry in prefixes.entries} - unready
    if ready or not unready:
        proxy.has_been_ready = True

    parameters = parse_qs(query, keep_blank_values=True)
    if "once" in parameters and proxy.has_been_ready:
        return set()
    if "app" in parameters:
        return set(parameters["app"]) - ready
    return unready


def _is_in_reach(proxy: ProxyState, entry: PrefixEntry) -> bool:
    """True if this proxy could get a request to a replica of the ingress."""
    route = entry.queue.route
    if route.replicas:
        return entry.queue.has_reachable_replica()
    # The ingress may be scaled to zero. Only the controller can start a replica for it.
    return route.seq != 0 and not route.unavailable and proxy.router.is_connected
