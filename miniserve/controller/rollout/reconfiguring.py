"""Bringing the options that change in place to one deployment's running replicas."""

import math

from miniserve.controller.records import Replica
from miniserve.controller.rollout.replicas import ReplicaSet, replica_config
from miniserve.spec import DeploymentSpec
from miniserve.wire.messages import FAILED_CONFIG, ConfigureReplica


def _user_part(config_id: str) -> str:
    return config_id.partition(":")[0]


class Reconfiguring:
    def __init__(self, replicas: ReplicaSet, spec: DeploymentSpec) -> None:
        self.error = ""
        self.behind = 0
        """How many replicas have yet to take the options."""
        self._replicas = replicas
        self._config = replica_config(spec)
        self._id = self._config.id

    def can_reach(self, replica: Replica) -> bool:
        """`reconfigure` has no way to be told that there is no longer a user_config."""
        return self._config.user_config is not None or not _user_part(replica.config_id)

    def has_user_config(self, replica: Replica) -> bool:
        return _user_part(replica.config_id) == _user_part(self._id)

    def advance(self, ready: list[Replica], step: int, now: float) -> None:
        """A new user_config reaches a step of replicas at a time. Limits reach all at once."""
        asked = self._replicas.asked
        stale = [one for one in ready if one.config_id != self._id or one.id in asked]
        self.behind = len(stale)
        allowed = step - sum(replica.id in asked for replica in stale)
        for replica in () if self.error else stale:
            is_gentle = self.has_user_config(replica)
            if replica.id not in asked and (is_gentle or allowed > 0):
                asked[replica.id] = self._id, now
                command = ConfigureReplica(
                    replica_id=replica.id, config=self._config, config_id=self._id
                )
                self._replicas.command(replica, command)
                allowed -= not is_gentle

    def hear(self, replica: Replica, error: str) -> None:
        config_id, _ = self._replicas.asked.pop(replica.id, ("", 0))
        if error and config_id == self._id:  # Or else it is about options since replaced.
            self.error = error

    # Where `reconfigure` hangs or cannot undo a change, only a new replica is known good.

    def replace_hung(self, asked_before: float = math.inf) -> None:
        for name, (_, asked_at) in self._replicas.asked.items():
            if asked_at < asked_before:
                self._replicas.condemn(self._replicas.by_id[name])

    def replace_failed(self) -> None:
        self.error = ""
        for replica in self._replicas.in_state("running"):
            if replica.config_id == FAILED_CONFIG:
                self._replicas.condemn(replica)
