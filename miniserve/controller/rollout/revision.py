"""Revisions: the versions of one deployment that exist side by side.

At rest a deployment has one revision. A deploy that needs a restart makes a new one current, and
the rollout moves the replica count over to it. A deploy that only changes options in place keeps
the current revision, and replaces its spec.
"""

from collections import defaultdict
from collections.abc import Iterator

from miniserve.controller.call_stats import CallStats
from miniserve.controller.records import Replica, ReplicaState
from miniserve.spec import DeploymentSpec
from miniserve.wire.messages import Endpoint


class Revision:
    """One version of a deployment, with its replicas, their endpoints and their traffic.

    A revision only holds these. `ReplicaSet` starts and stops the replicas.
    """

    def __init__(self, spec: DeploymentSpec) -> None:
        self.version = spec.version
        self.spec = spec
        """What a new replica of this revision is started from."""
        self.replicas: dict[str, Replica] = {}
        self.endpoints: dict[str, Endpoint] = {}
        """The address of each running replica, by the replica's id."""
        self.calls = CallStats()
        """The calls that reached these replicas. Their durations leave out queueing."""
        self._by_state: defaultdict[ReplicaState, dict[str, Replica]] = defaultdict(dict)

    def in_state(self, state: ReplicaState) -> list[Replica]:
        return list(self._by_state[state].values())

    def count(self, state: ReplicaState) -> int:
        return len(self._by_state[state])

    def can_keep(self, replica: Replica) -> bool:
        """True if the replica has this version, and need not be replaced for another reason."""
        return replica.version == self.version and not replica.is_condemned

    def add(self, replica: Replica) -> None:
        self.replicas[replica.id] = replica
        self._by_state[replica.state][replica.id] = replica

    def remove(self, replica: Replica) -> None:
        del self.replicas[replica.id]
        del self._by_state[replica.state][replica.id]
        self.endpoints.pop(replica.id, None)

    def set_state(self, replica: Replica, state: ReplicaState) -> None:
        del self._by_state[replica.state][replica.id]
        self._by_state[state][replica.id] = replica
        self.endpoints.pop(replica.id, None)
        replica.state = state

    def add_endpoint(self, replica: Replica, host: str) -> None:
        self.endpoints[replica.id] = endpoint_of(replica, host)


def endpoint_of(replica: Replica, host: str) -> Endpoint:
    return Endpoint(
        replica_id=replica.id,
        node_id=replica.node_id,
        socket=replica.socket,
        host=host,
        port=replica.port,
        version=replica.version,
    )


class Revisions:
    """All revisions of one deployment, and the role of each.

    A revision can have several roles. In an update in place, for example, the current revision is
    also the stable one. A revision with no role is kept until its last replica has exited.
    """

    def __init__(self, spec: DeploymentSpec) -> None:
        self.current = Revision(spec)
        """The revision that the deployment should run."""
        self.stable_in_update: Revision | None = None
        """The revision that the update in progress returns to if it fails. Otherwise None."""
        self.previous_stable: Revision | None = None
        """The revision that the last finished update can return to within its rollback window."""
        self._by_version = {spec.version: self.current}

    def __iter__(self) -> Iterator[Revision]:
        return iter(self._by_version.values())

    def get(self, version: str) -> Revision | None:
        return self._by_version.get(version)

    def of(self, replica: Replica) -> Revision:
        return self._by_version[replica.version]

    def is_rollback_target(self, revision: Revision) -> bool:
        return revision in (self.stable_in_update, self.previous_stable)

    def make_current(self, spec: DeploymentSpec) -> None:
        self.current = self._get_or_create(spec)
        self.current.spec = spec

    def set_rollback_targets(
        self, stable: DeploymentSpec | None, previous_stable: DeploymentSpec | None
    ) -> None:
        # If both have one version, the stable spec is the later one, so it is applied last.
        self.previous_stable = self._rollback_target(previous_stable)
        self.stable_in_update = self._rollback_target(stable)

    def add_replica(self, replica: Replica) -> None:
        """Put a new or a stored replica into the revision of its version.

        Only the current revision's spec is stored with the deployment. Any other revision begins
        with a bare spec, and gets its real one if it becomes current or a rollback target. Replicas
        are started for no other revision.
        """
        revision = self.get(replica.version)
        if revision is None:
            bare_spec = DeploymentSpec(name=replica.deployment, version=replica.version)
            revision = self._get_or_create(bare_spec)
        revision.add(replica)

    def drop_unused(self) -> None:
        """Forget each revision that has no replicas and no role."""
        for revision in list(self):
            has_role = revision is self.current or self.is_rollback_target(revision)
            if not has_role and not revision.replicas:
                del self._by_version[revision.version]

    def _rollback_target(self, spec: DeploymentSpec | None) -> Revision | None:
        if spec is None:
            return None
        revision = self._get_or_create(spec)
        if revision is not self.current:
            revision.spec = spec
        return revision

    def _get_or_create(self, spec: DeploymentSpec) -> Revision:
        if spec.version not in self._by_version:
            self._by_version[spec.version] = Revision(spec)
        return self._by_version[spec.version]
