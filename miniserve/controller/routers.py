"""The routers that are connected: what each has been sent, and what it has acked.

Every route and every table of prefixes goes out with a rising `seq`, and a router acks the last one
that it has acted on. So the controller can wait until all routers know of a change, for example
before it stops a replica.

Each worker is a *mirror*. It gets all of these messages, and the directory, for the processes of
its node to read while the controller is away. It acks nothing.

A receiver gets a deployment's whole route once on each link, and then only the changes.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from miniserve.controller.control_channel import ControlChannel
from miniserve.wire.messages import (
    DeploymentKey,
    Directory,
    EndpointEdit,
    Message,
    Prefixes,
    Route,
    RouteChange,
    RouterHello,
)

SILENCE_S = 5
"""A router that owes an ack or a report for this long is left out, until it catches up."""


class _Unacked(NamedTuple):
    seq: int
    sent_at: float


@dataclass(eq=False)
class ConnectedRouter:
    """The router of one proxy, or of one process that uses handles."""

    channel: ControlChannel
    hello: RouterHello
    is_in_replica: bool = False
    """Known from its first report."""
    subscribed_keys: set[DeploymentKey] = field(default_factory=set)
    editable_keys: set[DeploymentKey] = field(default_factory=set)
    """The deployments whose route it has been sent, if it reads route changes."""
    busy_keys: set[DeploymentKey] = field(default_factory=set)
    """The deployments in its last report."""
    keys_with_ejections: set[DeploymentKey] = field(default_factory=set)
    """The deployments of which its last report listed an ejected replica."""
    unacked: deque[_Unacked] = field(default_factory=deque)
    """Oldest first."""


class Routers:
    """Publishes routes and prefixes to the routers that subscribe, and tracks their acks."""

    def __init__(self, send: Callable[[ControlChannel, Message], None]) -> None:
        self.by_channel: dict[ControlChannel, ConnectedRouter] = {}
        self.seq = 0
        """The `seq` of the last message."""
        self.prefixes_seq = 0
        """The `seq` of the last change to the prefixes."""
        self._send = send
        self._routes: dict[DeploymentKey, Route] = {}
        self._prefixes: Prefixes | None = None
        self._directory: Directory | None = None
        self._mirrors: dict[ControlChannel, bool] = {}
        """Whether each reads route changes."""
        self._subscribers: defaultdict[DeploymentKey, set[ConnectedRouter]] = defaultdict(set)
        self._awaiting_ack: set[ConnectedRouter] = set()
        self._new_subscriptions: list[tuple[ConnectedRouter, DeploymentKey | None]] = []
        """Those not answered yet. A key of None stands for the prefixes, which every proxy gets."""

    # Mirrors

    def add_mirror(self, channel: ControlChannel, reads_route_changes: bool) -> None:
        self._mirrors[channel] = reads_route_changes
        if self._directory is not None:
            self._send(channel, self._directory)
        for message in (*self._routes.values(), self._prefixes):
            if message is not None:
                self._send(channel, message.model_copy(update={"seq": self.seq}))

    def remove_mirror(self, channel: ControlChannel) -> None:
        self._mirrors.pop(channel, None)

    def publish_directory(self, directory: Directory) -> None:
        if directory != self._directory:
            self._directory = directory
            self._send_to_mirrors(directory)

    def _send_to_mirrors(self, message: Message) -> None:
        for channel in self._mirrors:
            self._send(channel, message)

    # Messages from routers

    def join(self, channel: ControlChannel, hello: RouterHello) -> None:
        router = ConnectedRouter(channel, hello)
        self.by_channel[channel] = router
        if hello.is_proxy:
            self._new_subscriptions.append((router, None))

    def subscribe(self, router: ConnectedRouter, key: DeploymentKey) -> None:
        router.subscribed_keys.add(key)
        self._subscribers[key].add(router)
        self._new_subscriptions.append((router, key))

    def leave(self, router: ConnectedRouter) -> None:
        del self.by_channel[router.channel]
        self._awaiting_ack.discard(router)
        for key in router.subscribed_keys:
            self._subscribers[key].discard(router)
            if not self._subscribers[key]:
                del self._subscribers[key]

    def handle_ack(self, router: ConnectedRouter, seq: int) -> bool:
        """Note that a router has acted on everything up to `seq`. True if that ack is new."""
        is_new = False
        while router.unacked and router.unacked[0].seq <= seq:
            router.unacked.popleft()
            is_new = True
        if not router.unacked:
            self._awaiting_ack.discard(router)
        return is_new

    def have_acked(self, seq: int, now: float) -> bool:
        """True if every router that is not silent has acted on all it was sent up to `seq`."""
        for router in self._awaiting_ack:
            oldest = router.unacked[0]
            if oldest.seq <= seq and now - oldest.sent_at <= SILENCE_S:
                return False
        return True

    def have_proxies_acked_closing(self, now: float) -> bool:
        is_sent = self._prefixes is not None and self._prefixes.is_closing
        return is_sent and self.have_acked(self.prefixes_seq, now)

    def has_busy_proxy(self, node_id: str) -> bool:
        """True if a proxy of the node had calls in its last report."""
        return any(
            router.hello.is_proxy and router.hello.node_id == node_id and router.busy_keys
            for router in self.by_channel.values()
        )

    # Messages to routers

    def publish(self, route: Route, now: float, edits: list[EndpointEdit] | None = None) -> int:
        """Send a route to its subscribers, and return its `seq`.

        `edits` turn the replicas of the deployment's previous route into those of this one.
        """
        key = route.key
        self.seq += 1
        whole = route.model_copy(update={"seq": self.seq})
        change: Message = whole
        if edits is not None and key in self._routes:
            change = RouteChange(route=whole.model_copy(update={"replicas": []}), edits=edits)
        self._routes[key] = route

        subscribers = self._subscribers.get(key, set())
        can_edit = {router for router in subscribers if key in router.editable_keys}
        self._await_acks(subscribers, now)
        # Grouped by message, since only the one that was encoded last is cached.
        for router in subscribers - can_edit:
            self._send(router.channel, whole)
        for channel, reads_changes in self._mirrors.items():
            if not reads_changes:
                self._send(channel, whole)
        for router in can_edit:
            self._send(router.channel, change)
        for channel, reads_changes in self._mirrors.items():
            if reads_changes:
                self._send(channel, change)
        return self.seq

    def withdraw(self, key: DeploymentKey, now: float) -> None:
        """Tell a deployment's subscribers that it no longer exists."""
        self.publish(_route_to_nowhere(key), now)
        del self._routes[key]

    def publish_prefixes(self, prefixes: Prefixes, now: float) -> None:
        """Send the prefixes to every proxy, if they have changed."""
        if prefixes == self._prefixes:
            return
        self._prefixes = prefixes
        proxies = [router for router in self.by_channel.values() if router.hello.is_proxy]
        self._send_to_mirrors(self._send_numbered(proxies, prefixes, now))
        self.prefixes_seq = self.seq

    def send_initial_state(self, now: float) -> None:
        """Answer the new subscriptions. Call this after the passes, when every route is known."""
        for router, key in self._new_subscriptions:
            if router.channel not in self.by_channel:
                continue
            if key is not None:
                route = self._routes.get(key) or _route_to_nowhere(key)
                self._send_numbered([router], route, now)
                if router.hello.reads_route_changes:
                    router.editable_keys.add(key)
            elif self._prefixes is not None:
                self._send_numbered([router], self._prefixes, now)
        self._new_subscriptions.clear()

    def _send_numbered(
        self, routers: list[ConnectedRouter], message: Route | Prefixes, now: float
    ) -> Message:
        self.seq += 1
        numbered = message.model_copy(update={"seq": self.seq})
        self._await_acks(routers, now)
        for router in routers:
            self._send(router.channel, numbered)
        return numbered

    def _await_acks(self, routers: Collection[ConnectedRouter], now: float) -> None:
        unacked = _Unacked(self.seq, now)
        for router in routers:
            router.unacked.append(unacked)
        self._awaiting_ack.update(routers)


def _route_to_nowhere(key: DeploymentKey) -> Route:
    app, deployment = key
    return Route(key=key, unavailable=f"Application {app} has no deployment {deployment}.")
