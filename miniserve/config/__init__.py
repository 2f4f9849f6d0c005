"""Every option, declared once: its default, its range, its help and whether changing it restarts.

The decorator, config files, the REST API and the reference page all use these declarations.

    application.py   the top of a config file, and each application in it
    deployment.py    a deployment, and its ray_actor_options
    autoscaling.py   autoscaling_config
    canary.py        an application's canary
    runtime_env.py   runtime_env
    logs.py          logging_config
    tracing.py       tracing_config
    grpc.py          grpc_options
    routing.py       backpressure_config
    custom_policy.py a user's autoscaling policy
    proxy.py         proxy_location and http_options
    cluster.py       a --cluster file

`base.py` and `fields.py` have what the groups share, and `errors.py` and `suggestions.py` word the
errors. `yaml_file.py` reads and writes files. Only the names in `__all__` are public.
"""

from typing import TYPE_CHECKING

from miniserve._unsupported import missing_name_error
from miniserve.config import application, deployment, errors, fields, runtime_env
from miniserve.config.application import ApplicationConfig as ApplicationConfig
from miniserve.config.application import ServeConfig as ServeConfig
from miniserve.config.autoscaling import AutoscalingConfig
from miniserve.config.base import Options as Options
from miniserve.config.canary import CanaryConfig as CanaryConfig
from miniserve.config.cluster import ClusterConfig as ClusterConfig
from miniserve.config.cluster import NodeTypeConfig as NodeTypeConfig
from miniserve.config.custom_policy import (
    AggregationFunction,
    AutoscalingContext,
    AutoscalingPolicy,
)
from miniserve.config.deployment import ActorOptions as ActorOptions
from miniserve.config.deployment import DeploymentConfig as DeploymentConfig
from miniserve.config.fields import MAX_REPLICAS as MAX_REPLICAS
from miniserve.config.fields import Amount as Amount
from miniserve.config.fields import Float as Float
from miniserve.config.fields import Int as Int
from miniserve.config.fields import Json as Json
from miniserve.config.fields import Name as Name
from miniserve.config.fields import options_that_restart as options_that_restart
from miniserve.config.grpc import gRPCOptions
from miniserve.config.logs import LoggingConfig
from miniserve.config.proxy import HTTPOptions, ProxyLocation
from miniserve.config.routing import BackpressureConfig, RequestRouterConfig
from miniserve.config.runtime_env import RuntimeEnv as RuntimeEnv
from miniserve.config.tracing import TracingConfig

__all__ = [
    "AggregationFunction",
    "AutoscalingConfig",
    "AutoscalingContext",
    "AutoscalingPolicy",
    "BackpressureConfig",
    "HTTPOptions",
    "LoggingConfig",
    "ProxyLocation",
    "RequestRouterConfig",
    "TracingConfig",
    "gRPCOptions",
]

# A pickle names a class by its `__module__`. Naming this package, and not the file that defines the
# class, lets every release load the pickle.
for _exported in (
    ActorOptions,
    ApplicationConfig,
    AutoscalingConfig,
    ClusterConfig,
    DeploymentConfig,
    HTTPOptions,
    LoggingConfig,
    NodeTypeConfig,
    ProxyLocation,
    RuntimeEnv,
    ServeConfig,
    TracingConfig,
    AggregationFunction,
    AutoscalingPolicy,
    BackpressureConfig,
    gRPCOptions,
):
    _exported.__module__ = __name__

# The names under which stored pickles may refer to these. For example, the pickle of a user's own
# pydantic model with an AutoscalingConfig field names each validator of that group.
_AUTO = deployment.AUTO_SCALING
_as_json = fields.to_json_value
_as_text = runtime_env.number_to_text
_fraction = deployment.check_fraction
_name = fields.check_name
_no_bool = fields.reject_bool
_option = fields.option
_prefix = application.check_route_prefix
fault = errors.option_error

# Hidden from type checkers, which would otherwise accept any name from this module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
