"""One deployment at one router: the calls that wait, and the replicas that they go to."""

import asyncio
import itertools
from collections import Counter, OrderedDict
from time import monotonic
from typing import TYPE_CHECKING

from miniserve.exceptions import BackPressureError, DeploymentUnavailableError, MiniserveError
from miniserve.routing.call import Call
from miniserve.routing.meter import Meter
from miniserve.routing.pool import Pool
from miniserve.routing.replica_connection import Peer
from miniserve.wire import frames
from miniserve.wire.messages import DeploymentKey, DeploymentLoad, Route

if TYPE_CHECKING:
    from miniserve.routing.router import Router

# What a waiting call is taken to cost beyond its payload, so that empty calls are bounded too.
_CALL_OVERHEAD_BYTES = 2048
# The last frames of a replica that has exited may still be on their way.
_GONE_GRACE_S = 0.5


class DeploymentQueue:
    def __init__(self, router: "Router", key: DeploymentKey) -> None:
        self.key = key
        self.pool: Pool[Peer] = Pool()
        self._router = router
        self._route = Route(key=key)
        self._peers: dict[str, Peer] = {}
        self._ids = itertools.count(1)
        self._waiting: OrderedDict[int, Call] = OrderedDict()
        self._waiting_bytes = 0
        self._meter = Meter()

    def submit(self, call: Call) -> None:
        if not self._router.is_reporting:
            self._router.begin_reporting()
        call.id = next(self._ids)
        call.queue = self
        call.arrived_at = now = monotonic()
        self._meter.record_arrival(now)
        if self.pool.room and not self._waiting:
            self._send(call, self.pool.choose(call.model_id), now)
        elif error := self._refusal(call):
            self._fail(call, error)
        else:
            self._enqueue(call)
            if not self.pool.members and len(self._waiting) == 1:
                self._router.report_soon()

    def cancel(self, call: Call) -> None:
        """A call that has been sent keeps its slot until the replica says that it has ended."""
        if call.link is not None:
            call.send(frames.make_cancel(call.id))
        else:
            self._dequeue(call)
            self._leave(call)

    def dispatch(self) -> None:
        while self._waiting and self.pool.room:
            call = self._dequeue(next(iter(self._waiting.values())))
            self._send(call, self.pool.choose(call.model_id), monotonic())

    def fail_waiting(self, error: MiniserveError) -> None:
        for call in list(self._waiting.values()):
            self._fail(self._dequeue(call), error)

    def close(self) -> None:
        self.fail_waiting(DeploymentUnavailableError("miniserve has been shut down."))
        for peer in self._peers.values():
            peer.close()

    def load(self, now: float) -> DeploymentLoad | None:
        if not self._meter.in_flight:
            return self._meter.end_span(self.key, now, 0, {}, 0)
        firsts = (next(iter(peer.calls.values())) for peer in self._peers.values() if peer.calls)
        oldest_s = now - min((call.sent_at for call in firsts), default=now)
        running_by_version: Counter[str] = Counter()
        for peer in self._peers.values():
            if peer.calls:
                running_by_version[peer.version] += len(peer.calls)
        return self._meter.end_span(self.key, now, len(self._waiting), running_by_version, oldest_s)

    # What the controller says.

    def update(self, route: Route) -> None:
        sockets = {endpoint.replica_id: endpoint.socket for endpoint in self._route.replicas}
        is_first, self._route = not self._route.seq, route
        for endpoint in route.replicas:
            if sockets.get(endpoint.replica_id, endpoint.socket) != endpoint.socket:
                self._peers.pop(endpoint.replica_id).close()  # A new instance has reused the id.
            if endpoint.replica_id not in self._peers:
                self._peers[endpoint.replica_id] = self._router.reach(self, endpoint)
            self._peers[endpoint.replica_id].version = endpoint.version
        serving = [self._peers[endpoint.replica_id] for endpoint in route.replicas]
        self.pool.reset(serving, route.max_ongoing_requests)
        for replica_id in self._peers.keys() - self._listed():
            delay_s = _GONE_GRACE_S if self._peers[replica_id].calls else 0
            asyncio.get_running_loop().call_later(delay_s, self._forget, replica_id)
        self.dispatch()
        if is_first or route.unavailable:
            # These were let in before the limits were known.
            for call in [self._dequeue(call) for call in list(self._waiting.values())]:
                if error := self._refusal(call):
                    self._fail(call, error)
                else:
                    self._enqueue(call)

    def _listed(self) -> set[str]:
        return {*(endpoint.replica_id for endpoint in self._route.replicas), *self._route.draining}

    def _forget(self, replica_id: str) -> None:
        if replica_id in self._peers and replica_id not in self._listed():
            self._peers.pop(replica_id).close()

    # What a peer says.

    def reachable(self, peer: Peer, is_reachable: bool) -> None:
        peer.is_connecting = False
        self.pool.set_open(peer, is_reachable)
        self.dispatch()

    def release(self, call: Call, peer: Peer) -> None:
        del peer.calls[call.id]
        call.link = None
        self.pool.count(peer, -1)
        call.queue = None
        self._meter.record_end(call, peer.version, monotonic())

    def take_back(self, call: Call, peer: Peer) -> None:
        """The replica has not begun this call, so it returns to its place in the queue."""
        del peer.calls[call.id]
        call.link, call.sent_at = None, 0.0
        self.pool.count(peer, -1)
        if call.is_cancelled:
            self._leave(call)
        elif self._route.unavailable:
            self._fail(call, DeploymentUnavailableError(self._route.unavailable))
        else:
            ahead = list(itertools.takewhile(lambda other: other < call.id, self._waiting))
            self._enqueue(call)
            for call_id in reversed([*ahead, call.id]):
                self._waiting.move_to_end(call_id, last=False)

    def offered(self, peer: Peer, may_send_freely: bool) -> None:
        """Use or return the slot that a contended replica has reserved for this router."""
        self.dispatch()
        if self._waiting and peer.bit and peer.in_flight < self.pool.limit:
            self._send(self._dequeue(next(iter(self._waiting.values()))), peer, monotonic())
            if self._waiting and not may_send_freely:
                peer.link.send(frames.make_want())
                return
        else:
            peer.link.send(frames.make_decline())
        self.pool.set_open(peer, True)

    def _refusal(self, call: Call) -> MiniserveError | None:
        route, name = self._route, self.key[1]
        if route.unavailable:
            return DeploymentUnavailableError(route.unavailable)
        if route.is_closing:
            return DeploymentUnavailableError(f"Deployment {name} is being removed.")
        if self._waiting_bytes >= route.max_queued_bytes:
            limit = f"max_queued_bytes is {route.max_queued_bytes}"
            return BackPressureError(f"The queue of {name} is full: {limit}.")
        if 0 <= route.max_queued_requests <= len(self._waiting):
            coming = self.pool.limit * sum(peer.is_connecting for peer in self.pool.members)
            if len(self._waiting) >= route.max_queued_requests + coming:
                limit = f"max_queued_requests is {route.max_queued_requests}"
                return BackPressureError(f"The queue of {name} is full: {limit}.")
        return None

    def _send(self, call: Call, peer: Peer, now: float) -> None:
        call.link, call.sent_at = peer.link, now
        peer.calls[call.id] = call
        self.pool.count(peer, 1)
        # A lone call has no company to wait for.
        peer.link.send_promptly(call.first_frame(), at_once=self._meter.in_flight == 1)

    def _enqueue(self, call: Call) -> None:
        self._waiting[call.id] = call
        self._waiting_bytes += call.size_bytes + _CALL_OVERHEAD_BYTES

    def _dequeue(self, call: Call) -> Call:
        self._waiting_bytes -= call.size_bytes + _CALL_OVERHEAD_BYTES
        return self._waiting.pop(call.id)

    def _fail(self, call: Call, error: MiniserveError) -> None:
        call.queue = None
        call.fail(error)
        self._leave(call)

    def _leave(self, call: Call) -> None:
        call.queue = None
        self._meter.record_end(call, None, monotonic())
