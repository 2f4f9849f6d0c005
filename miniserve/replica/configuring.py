"""The options that change in a running replica."""

import json

from miniserve.spec import ReplicaConfig
from miniserve.wire.messages import (
    ConfigureReplica,
    StartReplica,
)


def _id_to_report(command: StartReplica | ConfigureReplica) -> str:
    """A controller that sends no id expects the replica to compute it."""
    return command.config_id or command.config.id


def _user_config_json(config: ReplicaConfig) -> str:
    """For comparing: unlike with `==`, the values 1, 1.0 and true differ. Key order is ignored."""
    return json.dumps(config.user_config, sort_keys=True)
