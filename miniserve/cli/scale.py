"""`miniserve scale`: changes a running deployment's replica count or autoscaling bounds."""

from typing import Annotated

from typer import Argument, Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.names import find_deployment
from miniserve.cli.output.progress import follow_rollout, show_changes
from miniserve.exceptions import ConfigError
from miniserve.instance.client import Client, Json


def scale(
    deployment: Annotated[str, Argument(metavar="DEPLOYMENT", help="Or APP/DEPLOYMENT.")],
    count: Annotated[int | None, Argument(metavar="[COUNT]", help="A fixed count.")] = None,
    min_replicas: Annotated[
        int | None, Option("--min", metavar="N", help="Autoscale from here.")
    ] = None,
    max_replicas: Annotated[
        int | None, Option("--max", metavar="N", help="Autoscale up to here.")
    ] = None,
    app: Annotated[str | None, Option("--app", help="Its application.")] = None,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Set a deployment's replica count or its bounds, until the next deploy. Nothing restarts.

    Example: miniserve scale Greeter 4
    """
    has_count = count is not None
    has_bounds = min_replicas is not None or max_replicas is not None
    if has_count == has_bounds:
        raise ConfigError("give either a COUNT, or --min and --max.")
    client = Client.require(address)
    if not app:
        app, deployment = find_deployment(client.status(), deployment)
    counts = flags.without_none(
        num_replicas=count, min_replicas=min_replicas, max_replicas=max_replicas
    )
    result = client.scale(app, deployment, counts)
    show_changes(result)
    if not no_wait:
        follow_rollout(client, result, is_far_enough=_is_scaled_during_canary)


def _is_scaled_during_canary(app: Json) -> bool:
    """True if both versions have their counts. The canary itself may go on for much longer."""
    canary = app.get("canary")
    if canary is None or canary["stage"] not in ("preview", "serving"):
        return False
    if canary["stage"] == "serving" and canary["percent"] == 0:
        return False
    deployments = list(app["deployments"].values())
    canary_sides = [deployment["canary"] for deployment in deployments if deployment["canary"]]
    return all(_has_its_count(deployment) for deployment in deployments + canary_sides)


def _has_its_count(deployment: Json) -> bool:
    """A deployment that is unhealthy may never have it, so it is not waited for."""
    if deployment["status"] == "UNHEALTHY":
        return True
    running = [replica for replica in deployment["replicas"] if replica["state"] == "RUNNING"]
    count: int = deployment["target_num_replicas"]
    return len(running) == count
