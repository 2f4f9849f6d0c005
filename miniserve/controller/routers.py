"""The routers that are connected: what each has been sent, and what it has acked.

Every route and every table of prefixes goes out with a rising `seq`, and a router acks the last one
that it has acted on. So the controller can wait until all routers know of a change, for example
before it stops a replica.

Each worker is a *mirror*. It gets all of these messages, and the directory, for the processes of
its node to read while the controller is away. It acks nothing.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from miniserve.controller.control_channel import ControlChannel
from miniserve.wire.messages import DeploymentKey, Directory, Message, Prefixes, Route, RouterHello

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
        self._mirrors: set[ControlChannel] = set()
        self._subscribers: defaultdict[DeploymentKey, set[ConnectedRouter]] = defaultdict(set)
        self._awaiting_ack: set[ConnectedRouter] = set()
        self._new_subscriptions: list[tuple[ConnectedRouter, DeploymentKey | None]] = []
        """Those not answered yet. A key of None stands for the prefixes, which every proxy gets."""

    # Mirrors

    def add_mirror(self, channel: ControlChannel) -> None:
        self._mirrors.add(channel)
        if self._directory is not None:
            self._send(channel, self._directory)
        for message in (*self._routes.values(), self._prefixes):
            if message is not None:
                self._send(channel, message.model_copy(update={"seq": self.seq}))

    def remove_mirror(self, channel: ControlChannel) -> None:
        self._mirrors.discard(channel)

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

    def publish(self, route: Route, now: float) -> int:
        """Send a route to its subscribers, and return its `seq`."""
        self._routes[route.key] = route
        subscribers = self._subscribers.get(route.key, ())
        self._send_to_mirrors(self._send_numbered(subscribers, route, now))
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
            elif self._prefixes is not None:
                self._send_numbered([router], self._prefixes, now)
        self._new_subscriptions.clear()

    def _send_numbered(
        self, routers: Iterable[ConnectedRouter], message: Route | Prefixes, now: float
    ) -> Message:
        self.seq += 1
        numbered = message.model_copy(update={"seq": self.seq})
        unacked = _Unacked(self.seq, now)
        for router in routers:
            router.unacked.append(unacked)
            self._awaiting_ack.add(router)
            self._send(router.channel, numbered)
        return numbered


def _route_to_nowhere(key: DeploymentKey) -> Route:
    app, deployment = key
    return Route(key=key, unavailable=f"Application {app} has no deployment {deployment}.")
