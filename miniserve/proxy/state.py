"""What all requests of one proxy share, whatever protocol their clients speak."""

import ipaddress
import itertools
import uuid
from collections.abc import Callable, Iterator

from miniserve.instance.settings import NodeSettings
from miniserve.instance.worker_link import WorkerLink
from miniserve.proxy.access_log import AccessLog
from miniserve.proxy.forwarded import Networks
from miniserve.proxy.prefixes import PrefixEntry, PrefixTable, PreviewAccess
from miniserve.routing.route_cache import RouteCache
from miniserve.routing.router import Router
from miniserve.wire.messages import PREVIEW_PATH, GuardedPrefix, Prefixes


class ProxyState:
    """A proxy's router, options and route prefixes, kept up to date by the controller."""

    def __init__(self, settings: NodeSettings) -> None:
        self.router = Router(
            settings.controller_address,
            settings.credentials,
            settings.node_id,
            self._on_prefixes,
            cache=RouteCache(settings.routes_folder),
        )
        self.worker = WorkerLink(settings)
        self.options = settings.http_options
        self.keeps_alive = self.options.keep_alive_timeout_s > 0
        """Whether a connection may be used for another request."""
        self.unready_apps: list[str] = []
        self.awaited_apps: list[str] = []
        """These two are as in `Prefixes`."""
        self.grpc_apps: dict[str, GuardedPrefix] = {}
        self.has_been_ready = False
        """See `health.py`."""
        self.trusted_networks: Networks = ()
        """The `trusted_proxies` option, parsed."""
        self.prefixes: PrefixTable | None = None
        """None until the controller has sent them. Requests wait until then."""
        self.on_first_prefixes: list[Callable[[], None]] = []
        """Called once, when `prefixes` is first set, to start the requests that have waited."""
        self.is_closing = False
        """The instance is shutting down, so new requests are refused."""
        self.is_draining = False
        """This node is leaving the instance, so health checks fail."""
        self.request_ids = _request_ids()
        self.access_log: AccessLog | None = None
        if settings.access_log:
            self.access_log = AccessLog(settings.access_log, settings.access_log_inner)

    def begin_draining(self) -> None:
        """Each response now ends its connection, so that the client connects to another node."""
        self.is_draining = True
        self.keeps_alive = False

    def _on_prefixes(self, message: Prefixes) -> None:
        is_first = self.prefixes is None
        self.options = message.http_options
        self.keeps_alive = self.options.keep_alive_timeout_s > 0 and not self.is_draining
        self.is_closing = message.is_closing
        self.grpc_apps = message.grpc_apps
        self.unready_apps = message.unready_apps
        self.awaited_apps = message.awaited_apps
        self.trusted_networks = tuple(map(ipaddress.ip_network, self.options.trusted_proxies))
        self.prefixes = self._make_table(message)
        if is_first:
            for callback in self.on_first_prefixes:
                callback()

    def _make_table(self, message: Prefixes) -> PrefixTable:
        entries = []
        for route_prefix, key in message.prefixes.items():
            entries.append(PrefixEntry(route_prefix, self.router.queue(key)))
        for route_prefix, guarded in message.guarded.items():
            queue = self.router.queue(guarded.key)
            entries.append(PrefixEntry(route_prefix, queue, api_keys=guarded.api_keys))
        previews = []
        for secret, preview in message.previews.items():
            access = PreviewAccess(PREVIEW_PATH + secret, preview.canary_id)
            queue = self.router.queue(preview.key)
            previews.append(PrefixEntry(preview.route_prefix, queue, access))
        return PrefixTable(entries, previews)


def _request_ids() -> Iterator[bytes]:
    """Yield unique ids in the form of a version 4 UUID.

    A new UUID for each request would be slow. So the ids share their first four fields, and the
    last field is a counter. The counter starts in the lower half of its range, so it never
    outgrows its 12 digits.
    """
    shared_fields = str(uuid.uuid4()).rpartition("-")[0]
    template = shared_fields.encode() + b"-%012x"
    for number in itertools.count(uuid.uuid4().node // 2):
        yield template % number
