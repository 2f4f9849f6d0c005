"""The options that change in a running replica, such as `user_config` and the number of slots."""

import json

import anyio
import anyio.to_thread

from miniserve import _context
from miniserve.replica import logs
from miniserve.replica.slots import Slots
from miniserve.replica.user import UserObject
from miniserve.spec import ReplicaConfig
from miniserve.wire.messages import FAILED_CONFIG, ConfigureReplica, Rank, StartReplica


class ConfigInForce:
    """The `ReplicaConfig` that a replica runs with, and the id that it reports for that config."""

    def __init__(self, command: StartReplica, slots: Slots) -> None:
        self.options = command.config
        self.id = _id_to_report(command)
        self._slots = slots
        self._applied_user_config: str | None = _user_config_json(command.config)
        """None after `reconfigure` has raised, so that the next one runs whatever its value."""
        self._updating = anyio.Lock()

    async def update(self, command: ConfigureReplica, user: UserObject) -> None:
        """Change to a new config, and call `reconfigure` if its `user_config` differs.

        If `reconfigure` raises, so does this. The options then stay as they were, and the id
        becomes FAILED_CONFIG.
        """
        # Both are read first, since `reconfigure` may mutate its argument.
        config_id = _id_to_report(command)
        user_config = _user_config_json(command.config)
        async with self._updating:
            try:
                if user_config != self._applied_user_config:
                    await user.reconfigure(command.config.user_config)
            except BaseException:
                self.id = FAILED_CONFIG
                self._applied_user_config = None
                raise
            self.options = command.config
            self.id = config_id
            self._applied_user_config = user_config
            self.apply_options()

    async def update_rank(self, rank: Rank, user: UserObject) -> None:
        async with self._updating:
            earlier = _context.get_replica_context().rank
            set_rank(rank)
            if user.takes_rank and _context.get_replica_context().rank != earlier:
                await user.reconfigure(self.options.user_config)

    def apply_options(self) -> None:
        """Apply every option other than `user_config`."""
        limit = self.options.max_ongoing_requests
        self._slots.set_limit(limit)
        # FastAPI runs each plain `def` route in one of anyio's threads, so each slot needs one.
        threads = anyio.to_thread.current_default_thread_limiter()
        threads.total_tokens = max(threads.total_tokens, limit)
        logs.configure(self.options.logging_config)


def set_rank(rank: Rank) -> None:
    context = _context.get_replica_context()
    context.rank = _context.ReplicaRank(rank.rank, rank.node_rank, rank.local_rank)
    context.world_size = rank.world_size


def _id_to_report(command: StartReplica | ConfigureReplica) -> str:
    """The controller's id for a config. An older controller expects the replica to compute it."""
    return command.config_id or command.config.id


def _user_config_json(config: ReplicaConfig) -> str:
    """A form for comparing, in which 1, 1.0 and true differ, and the order of keys does not."""
    return json.dumps(config.user_config, sort_keys=True)
