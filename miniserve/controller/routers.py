"""The routers that are connected: what each has been sent, and what it has confirmed."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from miniserve.controller.control_channel import ControlChannel
from miniserve.wire.messages import DeploymentKey, Message, Prefixes, Route, RouterHello

SILENCE_S = 5
"""A router that owes an answer for this long counts as dead, until it catches up."""


@dataclass(eq=False)
class ConnectedRouter:
    channel: ControlChannel
    hello: RouterHello
    keys: set[DeploymentKey] = field(default_factory=set)
    busy_keys: set[DeploymentKey] = field(default_factory=set)
    """The deployments in its last report."""
    unconfirmed: deque[tuple[int, float]] = field(default_factory=deque)


class Routers:
    def __init__(self, send: Callable[[ControlChannel, Message], None]) -> None:
        self.by_channel: dict[ControlChannel, ConnectedRouter] = {}
        self.seq = self.prefixes_seq = 0
        self._send = send
        self._subscribers: defaultdict[DeploymentKey, set[ConnectedRouter]] = defaultdict(set)
        self._newcomers: list[tuple[ConnectedRouter, DeploymentKey | None]] = []
        self._routes: dict[DeploymentKey, Route] = {}
        self._prefixes: Prefixes | None = None
        self._behind: set[ConnectedRouter] = set()

    def join(self, channel: ControlChannel, hello: RouterHello) -> None:
        router = self.by_channel[channel] = ConnectedRouter(channel, hello)
        if hello.is_proxy:
            self._newcomers.append((router, None))

    def subscribe(self, router: ConnectedRouter, key: DeploymentKey) -> None:
        router.keys.add(key)
        self._subscribers[key].add(router)
        self._newcomers.append((router, key))

    def leave(self, router: ConnectedRouter) -> None:
        del self.by_channel[router.channel]
        self._behind.discard(router)
        for key in router.keys:
            self._subscribers[key].discard(router)
            if not self._subscribers[key]:
                del self._subscribers[key]

    def confirm(self, router: ConnectedRouter, seq: int) -> bool:
        """Whether that is news."""
        owed = len(router.unconfirmed)
        while router.unconfirmed and router.unconfirmed[0][0] <= seq:
            router.unconfirmed.popleft()
        if not router.unconfirmed:
            self._behind.discard(router)
        return len(router.unconfirmed) < owed

    def have_acked(self, seq: int, now: float) -> bool:
        """Whether every live router has acted on all that was published up to `seq`."""
        firsts = (router.unconfirmed[0] for router in self._behind)
        return all(owed > seq or now - sent > SILENCE_S for owed, sent in firsts)

    def publish(self, route: Route, now: float) -> int:
        self._routes[route.key] = route
        self._tell(list(self._subscribers.get(route.key, ())), route, now)
        return self.seq

    def withdraw(self, key: DeploymentKey, now: float) -> None:
        self.publish(_missing(key), now)
        del self._routes[key]

    def publish_prefixes(self, prefixes: Prefixes, now: float) -> None:
        if prefixes != self._prefixes:
            self._prefixes = prefixes
            self._tell(
                [one for one in self.by_channel.values() if one.hello.is_proxy], prefixes, now
            )
            self.prefixes_seq = self.seq

    def greet_newcomers(self, now: float) -> None:
        for router, key in self._newcomers:
            news = self._prefixes if key is None else self._routes.get(key) or _missing(key)
            if news and router.channel in self.by_channel:
                self._tell([router], news, now)
        self._newcomers.clear()

    def _tell(self, routers: list[ConnectedRouter], news: Route | Prefixes, now: float) -> None:
        self.seq += 1
        numbered = news.model_copy(update={"seq": self.seq})
        for router in routers:
            router.unconfirmed.append((self.seq, now))
            self._behind.add(router)
            self._send(router.channel, numbered)


def _missing(key: DeploymentKey) -> Route:
    return Route(key=key, unavailable=f"Application {key[0]} has no deployment {key[1]}.")
