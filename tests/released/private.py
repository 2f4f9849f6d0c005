"""Every private name that these tests use. When code moves, only this file follows it."""

from miniserve.actor import frames
from miniserve.actor.auth import MAGIC, PROTOCOL
from miniserve.actor.messages import Message
from miniserve.actor.spec import AppSpec, DeploymentSpec, ReplicaConfig
from miniserve.app import archive
from miniserve.config import ApplicationConfig, DeploymentConfig, ServeConfig, restarting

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
    "restarting",
]

PROCESS_MODULES = (
    "miniserve.controller.main",
    "miniserve.proxy.main",
    "miniserve.replica.main",
    "miniserve.worker.main",
)
