"""Updates in place: bringing new options to the running replicas of one deployment.

A replica reports the id of the config that it runs with. A replica whose id is not the wanted one
is sent the wanted config. A new `user_config` calls the user's `reconfigure`, which can fail or
hang, so it is sent to at most `Pacer.step_size` replicas at a time. Other options are sent to
all replicas at once.
"""

import math

from miniserve.controller.records import Replica
from miniserve.controller.rollout.replicas import ReplicaSet, replica_config
from miniserve.spec import DeploymentSpec, user_config_hash
from miniserve.wire.messages import FAILED_CONFIG


class Reconfiguring:
    """The progress of one spec's options. A deployment makes a new one for each spec."""

    def __init__(self, replicas: ReplicaSet, spec: DeploymentSpec) -> None:
        self.error = ""
        """Why `reconfigure` failed. While this is set, no further replica is reconfigured."""
        self.behind = 0
        """How many ready replicas have yet to take the options."""
        self._replicas = replicas
        self._config = replica_config(spec)
        self._config_id = self._config.id
        self._has_user_config = self._config.user_config is not None

    def can_update_in_place(self, replica: Replica) -> bool:
        """False if the spec removes the replica's user_config, which `reconfigure` cannot do."""
        return self._has_user_config or not user_config_hash(replica.config_id)

    def has_wanted_user_config(self, replica: Replica) -> bool:
        return user_config_hash(replica.config_id) == user_config_hash(self._config_id)

    def is_behind(self, replica: Replica) -> bool:
        return replica.config_id != self._config_id or replica.id in self._replicas.pending_configs

    def advance(self, ready: list[Replica], step: int) -> None:
        """Send the config to those replicas whose turn has come."""
        pending = self._replicas.pending_configs
        behind = [replica for replica in ready if self.is_behind(replica)]
        self.behind = len(behind)
        if self.error:
            return
        waiting = [replica for replica in behind if replica.id not in pending]
        in_progress = len(behind) - len(waiting)
        for replica in waiting:
            if self.has_wanted_user_config(replica):
                self._replicas.configure(replica, self._config, self._config_id)
            elif in_progress < step:
                self._replicas.configure(replica, self._config, self._config_id)
                in_progress += 1

    def handle_answer(self, replica: Replica, error: str) -> None:
        """Note a replica's answer. An error about a config that was replaced since is ignored."""
        pending = self._replicas.pending_configs.pop(replica.id, None)
        if error and pending and pending.config_id == self._config_id:
            self.error = error

    def condemn_hung(self, sent_before: float = math.inf) -> None:
        """Condemn each replica that has not answered a config that was sent before this time."""
        for pending in self._replicas.pending_configs.values():
            if pending.sent_at < sent_before:
                self._replicas.condemn(pending.replica)

    def condemn_failed(self) -> None:
        """Condemn each replica whose `reconfigure` raised, since its state is unknown."""
        self.error = ""
        for replica in self._replicas.in_state("running"):
            if replica.config_id == FAILED_CONFIG:
                self._replicas.condemn(replica)
