"""One deployment at one router: the calls that wait, and the replicas that they go to."""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from time import monotonic

from miniserve.exceptions import BackPressureError, DeploymentUnavailableError, MiniserveError
from miniserve.policy import affinity
from miniserve.policy.waiting_line import WaitingLine
from miniserve.routing.call import TIMED_OUT, Call
from miniserve.routing.meter import Meter
from miniserve.routing.outliers import OutlierDetector
from miniserve.routing.pool import Pool
from miniserve.routing.replica_connection import ConnectionToReplica
from miniserve.routing.report_timer import ReportTimer
from miniserve.routing.shedding import Shedder
from miniserve.wire import frames
from miniserve.wire.messages import (
    DeploymentKey,
    DeploymentLoad,
    Endpoint,
    ReplicaLoad,
    Route,
    ordinary_key,
)

# Added to the size of each queued call, so that `max_queued_bytes` also bounds empty calls.
_CALL_OVERHEAD_BYTES = 2048
# The link to a replica that has left the route stays open this long if the replica holds calls,
# because its last frames may still be on their way.
_LAST_FRAMES_GRACE_S = 0.5
# Once there are sessions, calls wait up to this long for new links. Otherwise a new router would
# send its first calls to whichever replica answered first.
_LINK_WAIT_S = 0.25

ConnectTo = Callable[["DeploymentQueue", Endpoint], ConnectionToReplica]


class DeploymentQueue:
    """Sends each call to a replica that has room, and queues it if none has.

    A call enters through `submit`. It leaves through `release` if it ended at a replica, and
    through `_end_unsent` if it did not. It may also move to another queue: see `canary.py`.
    """

    def __init__(
        self, key: DeploymentKey, report_timer: ReportTimer, connect_to: ConnectTo
    ) -> None:
        self.key = key
        self.pool: Pool[ConnectionToReplica] = Pool()
        self.outliers = OutlierDetector(self.pool, report_timer.report_soon)
        self._name = ordinary_key(key)[1]
        """The deployment's name, for errors."""
        self._divert: Callable[[Call], bool] | None = None
        """Set during a canary. It gets each new call first, and returns True if it has taken it."""
        self._report_timer = report_timer
        self._connect_to = connect_to
        self.route = Route(key=key)
        self._replicas: dict[str, ConnectionToReplica] = {}
        """By replica id. Unlike the pool, this includes replicas that are draining."""
        self._call_ids = itertools.count(1)
        self._line: WaitingLine[Call] = WaitingLine(self._list_running_priorities)
        self._shedder = Shedder(self._line, self._name, self._fail_removed)
        self._queued_bytes = 0
        self._has_affinities = False
        """True once a call with a model or a session has been queued."""
        self._has_sessions = False
        self._links_due_at = 0.0
        self._meter = Meter()

    # Calls.

    def submit(self, call: Call) -> None:
        """Send the call, queue it, or fail it before returning."""
        if self._divert is not None and self._divert(call):
            return
        if not self._report_timer.is_ticking:
            self._report_timer.start_ticking()
        now = monotonic()
        call.id = next(self._call_ids)
        call.queue = self
        call.arrived_at = now
        self._meter.record_arrival(now)
        if call.session_key:
            self._has_sessions = True
        is_held = self._has_sessions and self._awaits_links()
        if self.pool.with_room and not self._line.count and not is_held:
            self._send(call, self.outliers.choose(call, now), now)
            return
        is_queued = self._enqueue_or_fail(call)
        if is_queued and self._line.count == 1 and not self.pool.candidates:
            # The deployment may be scaled to zero, and this report makes it start a replica.
            self._report_timer.report_soon()

    def cancel(self, call: Call) -> None:
        """Drop a queued call. A call that was sent keeps its slot until its replica ends it."""
        self.record_give_up(call, monotonic())
        if call.link is not None:
            call.send(frames.make_cancel(call.id))
        else:
            self._dequeue(call)
            self._end_unsent(call)

    def record_give_up(self, call: Call, left_at: float) -> None:
        """Learn from a call whose client waits no longer. The call itself goes on."""
        self._shedder.record_give_up(call, left_at)

    def fail_queued(self, error: MiniserveError) -> None:
        for call in self._line.calls():
            self._dequeue(call)
            self.fail_unsent(call, error)

    def fail_calls(self, error: MiniserveError) -> None:
        """Fail the running calls with `error`, and the queued ones as unavailable."""
        self.fail_queued(DeploymentUnavailableError(str(error)))
        for replica in self._replicas.values():
            for call in list(replica.calls.values()):
                if not call.is_cancelled:
                    self.record_cut_off(replica)
                    call.is_excused = True
                    call.fail(error)
                    call.cancel()

    def close(self) -> None:
        """Fail every call, and disconnect from every replica."""
        self.fail_queued(DeploymentUnavailableError("miniserve has been shut down."))
        for replica in self._replicas.values():
            replica.close()

    @property
    def has_calls(self) -> bool:
        return self._meter.in_flight > 0

    def has_reachable_replica(self) -> bool:
        """True if some replica has a link, or is getting its first. It may be full."""
        return any(replica.is_reachable for replica in self.pool.candidates)

    def has_working_replica(self) -> bool:
        """True if some replica accepts calls, or holds a call of this router."""
        return any(replica.is_open or replica.calls for replica in self.pool.candidates)

    def take_load(self, now: float) -> DeploymentLoad | None:
        """Return the load since the previous report, or None if there was none."""
        running_by_version: Counter[str] = Counter()
        oldest_sent_at = now
        awaited_s = {}
        by_replica = {}
        if self._meter.in_flight:  # An idle deployment may have many replicas to loop over.
            for replica in self._replicas.values():
                if replica.calls:
                    running_by_version[replica.version] += len(replica.calls)
                    by_replica[replica.replica_id] = _replica_load(replica, now)
                    oldest_call = next(iter(replica.calls.values()))
                    oldest_sent_at = min(oldest_sent_at, oldest_call.sent_at)
                    awaited_call = replica.oldest_awaited_call()
                    if awaited_call is not None:
                        awaited_s[replica.replica_id] = now - awaited_call.sent_at
        oldest_s = now - oldest_sent_at
        load = self._meter.end_span(
            self.key, now, self._line.count, running_by_version, oldest_s, awaited_s
        )
        if load is not None:
            load.by_replica = by_replica
        return load

    # Routes from the controller.

    def update(self, route: Route) -> None:
        """Apply a new route: its replicas, and its limits."""
        previous = self.route
        self.route = route
        self._apply_route(previous)

    def _apply_route(self, previous: Route) -> None:
        route = self.route
        self._connect_to_new_replicas()
        if self._links_due_at > monotonic():
            asyncio.get_running_loop().call_later(2 * _LINK_WAIT_S, self.dispatch)
        if route.missing or previous.missing:
            for replica_id, replica in self._replicas.items():
                replica.set_missing(replica_id in route.missing)
        serving = [self._replicas[endpoint.replica_id] for endpoint in route.replicas]
        self.pool.reset(serving, route.max_ongoing_requests)
        self.outliers.on_pool_reset()
        self._line.configure(len(serving) * route.max_ongoing_requests, route.max_wait_s)
        self._schedule_disconnects()
        self.dispatch()
        # Calls that came before the first route were queued without knowing the limits. A route
        # that is unavailable fails the queued calls too.
        if previous.seq == 0 or route.unavailable:
            self._recheck_queued_calls()

    def _connect_to_new_replicas(self) -> None:
        for endpoint in self.route.replicas:
            replica_id = endpoint.replica_id
            if (
                replica_id in self._replicas
                and self._replicas[replica_id].socket != endpoint.socket
            ):
                self._replicas.pop(replica_id).close()  # A new instance has reused the id.
            if replica_id not in self._replicas:
                self._replicas[replica_id] = self._connect_to(self, endpoint)
                self._replicas[replica_id].key = affinity.key_of(replica_id)
                self._links_due_at = monotonic() + _LINK_WAIT_S
            self._replicas[replica_id].version = endpoint.version
            app_version = self.route.app_versions.get(endpoint.version)
            self._replicas[replica_id].app_version = app_version or endpoint.version
            self._replicas[replica_id].slots = self.route.max_ongoing_requests
            self._replicas[replica_id].socket = endpoint.socket

    def _schedule_disconnects(self) -> None:
        loop = asyncio.get_running_loop()
        for replica_id in self._replicas.keys() - _ids_in(self.route):
            delay_s = _LAST_FRAMES_GRACE_S if self._replicas[replica_id].calls else 0
            loop.call_later(delay_s, self._disconnect_unless_in_route, replica_id)

    def _disconnect_unless_in_route(self, replica_id: str) -> None:
        if replica_id in self._replicas and replica_id not in _ids_in(self.route):
            self._replicas.pop(replica_id).close()

    def _recheck_queued_calls(self) -> None:
        for call in self._dequeue_all():
            self._enqueue_or_fail(call)

    # Moving to another queue of the same deployment. The two must share their call ids.

    def move_calls(self, calls: list[Call], destination: "DeploymentQueue") -> None:
        """Queue calls that have left this queue in another one, whatever its limits are."""
        if not calls:
            return
        self._transfer(calls, destination)
        for call in sorted([*destination._dequeue_all(), *calls], key=attrgetter("id")):
            destination._enqueue(call)
        destination.dispatch()
        if destination.route.unavailable:
            destination._recheck_queued_calls()

    def move_replicas(self, route: Route, destination: "DeploymentQueue") -> None:
        """Give `destination` the links and the calls of the replicas in its next `route`."""
        moving_ids = (self._replicas.keys() & _ids_in(route)) - destination._replicas.keys()
        if not moving_ids:
            return
        staying = [each for each in self.pool.candidates if each.replica_id not in moving_ids]
        self.pool.reset(staying, self.pool.limit)
        self.outliers.on_pool_reset()
        for replica_id in moving_ids:
            replica = self._replicas.pop(replica_id)
            replica.move_to(destination)
            destination._replicas[replica_id] = replica
            self._transfer(list(replica.calls.values()), destination)

    def _transfer(self, calls: list[Call], destination: "DeploymentQueue") -> None:
        now = monotonic()
        self._meter.record_move(-len(calls), now)
        destination._meter.record_move(len(calls), now)
        for call in calls:
            call.queue = destination

    # For ConnectionToReplica.

    def dispatch(self) -> None:
        """Send queued calls for as long as some replica has room."""
        line = self._line
        if line.has_limit and line.count:
            self._shedder.shed_overdue()
        if self._has_sessions and self._awaits_links():
            return
        while line.count and self.pool.with_room:
            now = monotonic()
            call = self._dequeue_next(self.pool.with_room, now)
            self._send(call, self.outliers.choose(call, now), now)

    def _awaits_links(self) -> bool:
        if monotonic() >= self._links_due_at:
            return False
        return any(replica.is_connecting for replica in self.pool.candidates)

    def on_long_unreachable(self, replica: ConnectionToReplica, error: Exception) -> None:
        """Fail the queued calls if no replica can be reached, as when a firewall is in the way."""
        if not self.has_reachable_replica():
            reason = f"Replica {replica.replica_id} cannot be reached from this node: {error!r}"
            self.fail_queued(DeploymentUnavailableError(reason))

    def count_queued(self) -> int:
        return self._line.count

    def room_at(self, replica: ConnectionToReplica) -> int:
        """How many more calls this router could give to the replica, if that offered the slots."""
        is_in_routing = replica.bit != 0 and not replica.is_ejected
        if not is_in_routing:
            return 0
        return max(0, self.pool.limit - replica.in_flight)

    def highest_queued_priority(self) -> int:
        return self._line.highest_priority()

    def send_next_call(self, replica: ConnectionToReplica) -> None:
        """Send the next queued call to a replica that has offered a slot."""
        now = monotonic()
        call = self._dequeue_next(replica.bit, now)
        self.pool.choose(call.model_id, replica.bit)  # So that the pool knows where the model is.
        self._send(call, replica, now)

    def release(self, call: Call, replica: ConnectionToReplica) -> None:
        """Free the slot of a call that has ended at the replica."""
        del replica.calls[call.id]
        call.link = None
        call.queue = None
        self.pool.add_in_flight(replica, -1)
        now = monotonic()
        self._meter.record_end(call, replica.version, now)
        if self._line.count or self._line.has_limit:
            self._shedder.record_end(call, now)

    def record_cut_off(self, replica: ConnectionToReplica) -> None:
        """Count a call that is lost with its replica while its caller waits."""
        self._meter.record_cut_off(replica.replica_id)

    def requeue(self, call: Call, replica: ConnectionToReplica) -> None:
        """Return a call that the replica has not begun to its original place in the queue."""
        del replica.calls[call.id]
        call.link = None
        call.sent_at = 0.0
        self.pool.add_in_flight(replica, -1)
        if call.is_cancelled:
            self._end_unsent(call)
        else:
            self._queue_again(call)

    def _queue_again(self, call: Call) -> None:
        if self.route.unavailable:
            self.fail_unsent(call, DeploymentUnavailableError(self.route.unavailable))
        else:
            self._enqueue_in_order(call)

    # The queue itself.

    def _send(self, call: Call, replica: ConnectionToReplica, now: float) -> None:
        link = replica.link
        call.link = link
        call.sent_at = now
        call.replica = replica
        replica.calls[call.id] = call
        self.pool.add_in_flight(replica, 1)
        # With no other call in flight, there is nothing to coalesce this frame with.
        link.send_promptly(call.first_frame(), self._meter.in_flight == 1)

    def _enqueue_or_fail(self, call: Call) -> bool:
        """Queue the call and return True, unless the route or an overload forbids it."""
        error = self._reason_not_to_queue(call)
        if error is not None:
            self.fail_unsent(call, error)
            return False
        self._enqueue(call)
        return True

    def _reason_not_to_queue(self, call: Call) -> MiniserveError | None:
        """In a full queue, this makes room for the call by failing calls of a lower priority."""
        route = self.route
        if route.unavailable:
            return DeploymentUnavailableError(route.unavailable)
        if route.is_closing:
            return DeploymentUnavailableError(f"Deployment {self._name} is being removed.")
        if self._line.has_limit:
            error = self._shedder.check_arrival(call)
            if error is not None:
                return error
        while True:
            bound = self._describe_reached_bound()
            if bound is None:
                return None
            text = f"The queue of {self._name} is full: {bound}."
            displaced = self._line.displace(call.priority, monotonic())
            if displaced is None:
                return self._shedder.make_error(call, text)
            self._fail_removed(displaced, self._shedder.make_error(displaced, text))

    def _describe_reached_bound(self) -> str | None:
        route = self.route
        if self._queued_bytes >= route.max_queued_bytes:
            return f"max_queued_bytes is {route.max_queued_bytes}"
        has_limit = route.max_queued_requests >= 0
        if has_limit and self._line.count >= route.max_queued_requests:
            # Calls that wait only for a link to open do not count against the limit.
            connecting = [replica for replica in self.pool.candidates if replica.is_connecting]
            if self._line.count >= route.max_queued_requests + len(connecting) * self.pool.limit:
                return f"max_queued_requests is {route.max_queued_requests}"
        return None

    def _enqueue(self, call: Call) -> None:
        self._has_affinities |= call.has_affinity
        self._line.add(call)
        self._queued_bytes += call.size_bytes + _CALL_OVERHEAD_BYTES
        if self._line.has_priorities:
            self._announce_priority(call)

    def _enqueue_in_order(self, call: Call) -> None:
        self._has_affinities |= call.has_affinity
        self._line.put_back(call)
        self._queued_bytes += call.size_bytes + _CALL_OVERHEAD_BYTES
        if self._line.has_priorities:
            self._announce_priority(call)

    def _announce_priority(self, call: Call) -> None:
        """Move this router up in the replicas' lines, if the call is the first of its priority."""
        if self._line.is_first(call):
            for replica in self.pool.candidates:
                replica.raise_priority(call.priority)

    def _dequeue(self, call: Call) -> None:
        self._line.remove(call)
        self._queued_bytes -= call.size_bytes + _CALL_OVERHEAD_BYTES

    def _dequeue_all(self) -> list[Call]:
        calls = self._line.calls()
        for call in calls:
            self._dequeue(call)
        return calls

    def _dequeue_next(self, free: int, now: float) -> Call:
        """`free` is the set of replicas that can take the call."""
        suits = partial(self._suits, free) if self._has_affinities else None
        call = self._line.pop(now, suits)
        self._queued_bytes -= call.size_bytes + _CALL_OVERHEAD_BYTES
        return call

    def _suits(self, free: int, call: Call) -> bool:
        return self.pool.suits(free, call.model_id, call.session_key)

    def _list_running_priorities(self) -> list[int]:
        replicas = self._replicas.values()
        return [call.priority for replica in replicas for call in replica.calls.values()]

    def _fail_removed(self, call: Call, error: MiniserveError) -> None:
        """Fail a call that the line itself has removed."""
        self._queued_bytes -= call.size_bytes + _CALL_OVERHEAD_BYTES
        self.fail_unsent(call, error)

    def fail_unsent(self, call: Call, error: MiniserveError) -> None:
        """Fail a call that is neither queued nor at a replica."""
        call.queue = None  # First, so that a `cancel` from within `fail` does nothing.
        if isinstance(error, BackPressureError):
            self._apply_backpressure_config(error)
            self._meter.record_shed()
        call.fail(error)
        self._end_unsent(call)

    def _apply_backpressure_config(self, error: BackPressureError) -> None:
        config = self.route.backpressure
        if config is not None:
            error.status_code = config.status_code
            if config.retry_after_s is not None:
                error.retry_after_s = math.ceil(config.retry_after_s)

    def _end_unsent(self, call: Call) -> None:
        call.queue = None
        self._meter.record_end(call, None, monotonic())


def _replica_load(replica: ConnectionToReplica, now: float) -> ReplicaLoad:
    calls = replica.calls.values()  # Oldest first.
    load = ReplicaLoad(running=len(calls), oldest_s=now - next(iter(calls)).sent_at)
    for call in calls:
        has_begun_answer = call.first_byte_at or 0 < call.status < TIMED_OUT
        if not has_begun_answer:
            load.unanswered_s = now - call.sent_at
            load.unanswered_id, _ = call.describe()
            break
    return load


def _ids_in(route: Route) -> set[str]:
    serving = {endpoint.replica_id for endpoint in route.replicas}
    return serving.union(route.draining)
