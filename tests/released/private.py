"""Every private name that these tests use. When code moves, only this file follows it."""

from miniserve.app import archive, stored_pickles
from miniserve.config import ApplicationConfig, DeploymentConfig, ServeConfig, options_that_restart
from miniserve.spec import AppSpec, DeploymentSpec, ReplicaConfig
from miniserve.wire import frames
from miniserve.wire.auth import MAGIC, PROTOCOL
from miniserve.wire.messages import Message

__all__ = [
    "MAGIC",
    "PROCESS_MODULES",
    "PROTOCOL",
    "AppSpec",
    "ApplicationConfig",
    "DeploymentConfig",
    "DeploymentSpec",
    "Message",
    "ReplicaConfig",
    "ServeConfig",
    "archive",
    "frames",
    "options_that_restart",
    "stored_pickles",
]

PROCESS_MODULES = (
    "miniserve.controller.main",
    "miniserve.proxy.main",
    "miniserve.replica.main",
    "miniserve.worker.main",
)
