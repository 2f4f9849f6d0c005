"""The options of an application and of a config file that change its deployments' scaling."""

import math

from miniserve.config import AutoscalingPolicy, DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.spec import AppSpec

_COUNTS = ("min_replicas", "max_replicas", "initial_replicas", "min_active_replicas")


def share_policy(spec: AppSpec, policy: AutoscalingPolicy) -> None:
    for deployment in spec.deployments:
        scaling = deployment.config.scaling
        if scaling is not None:
            options = {"autoscaling_config": scaling.model_dump() | {"policy": policy.model_dump()}}
            deployment.config = deployment.config.with_overrides(options, deployment.name)
            deployment.shares_policy = True


def check_external_scaler(spec: AppSpec) -> None:
    for deployment in spec.deployments:
        if spec.has_external_scaler and deployment.config.scaling is not None:
            raise ConfigError(
                f"application {spec.name} has external_scaler_enabled, so deployment "
                f"{deployment.name} cannot autoscale too. Give it a fixed num_replicas."
            )


def apply_capacity(spec: AppSpec, percent: float) -> None:
    for deployment in spec.deployments:
        if percent == 0:
            deployment.is_paused = True
        elif percent < 100:
            deployment.config = _scaled(deployment.config, percent)


def _scaled(config: DeploymentConfig, percent: float) -> DeploymentConfig:
    def share_of(count: int | None) -> int | None:
        """Rounded half up, and at least 1 unless the count is 0."""
        return count and max(1, math.floor(count * percent / 100 + 0.5))

    scaling = config.scaling
    if scaling is None:
        return config.with_overrides({"num_replicas": share_of(config.initial_count)})
    counts = {name: share_of(getattr(scaling, name)) for name in _COUNTS}
    return config.with_overrides({"autoscaling_config": scaling.model_dump() | counts})
