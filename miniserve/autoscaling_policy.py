"""The built-in rule, for a policy of your own to build on."""

from typing import Any

from miniserve.config import AutoscalingContext

__all__ = ["default_autoscaling_policy", "replica_queue_length_autoscaling_policy"]


def replica_queue_length_autoscaling_policy(
    ctx: AutoscalingContext,
) -> tuple[float, dict[str, Any]]:
    """The load divided by `target_ongoing_requests`, and the unchanged state."""
    return ctx.total_num_requests / ctx.config.target_ongoing_requests, ctx.policy_state


default_autoscaling_policy = replica_queue_length_autoscaling_policy
