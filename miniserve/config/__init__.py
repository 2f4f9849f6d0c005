"""Every option, declared once: its default, its range, its help and what changing it restarts."""

from typing import TYPE_CHECKING

from miniserve._unsupported import missing_name_error
from miniserve.config.application import ApplicationConfig as ApplicationConfig
from miniserve.config.application import ServeConfig as ServeConfig
from miniserve.config.application import _prefix as _prefix
from miniserve.config.autoscaling import AutoscalingConfig as AutoscalingConfig
from miniserve.config.base import Options as Options
from miniserve.config.cluster import ClusterConfig as ClusterConfig
from miniserve.config.cluster import NodeTypeConfig as NodeTypeConfig
from miniserve.config.deployment import _AUTO as _AUTO
from miniserve.config.deployment import ActorOptions as ActorOptions
from miniserve.config.deployment import DeploymentConfig as DeploymentConfig
from miniserve.config.deployment import _fraction as _fraction
from miniserve.config.errors import fault as fault
from miniserve.config.fields import MAX_REPLICAS as MAX_REPLICAS
from miniserve.config.fields import Amount as Amount
from miniserve.config.fields import Float as Float
from miniserve.config.fields import Int as Int
from miniserve.config.fields import Json as Json
from miniserve.config.fields import Name as Name
from miniserve.config.fields import _as_json as _as_json
from miniserve.config.fields import _name as _name
from miniserve.config.fields import _no_bool as _no_bool
from miniserve.config.fields import _option as _option
from miniserve.config.fields import options_that_restart as options_that_restart
from miniserve.config.logs import LoggingConfig as LoggingConfig
from miniserve.config.proxy import HTTPOptions as HTTPOptions
from miniserve.config.proxy import ProxyLocation as ProxyLocation
from miniserve.config.runtime_env import RuntimeEnv as RuntimeEnv
from miniserve.config.runtime_env import _as_text as _as_text

__all__ = ["AutoscalingConfig", "HTTPOptions", "LoggingConfig", "ProxyLocation"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
