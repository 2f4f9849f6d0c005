"""`miniserve scale`."""

from typing import Annotated
from urllib.parse import quote

from typer import Argument, Option

from miniserve.cli.inputs import flags
from miniserve.cli.output.progress import _see_through
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance.client import Client


def scale(
    deployment: Annotated[str, Argument(metavar="DEPLOYMENT", help="Or APP/DEPLOYMENT.")],
    count: Annotated[int | None, Argument(metavar="[COUNT]", help="A fixed count.")] = None,
    low: Annotated[int | None, Option("--min", metavar="N", help="Autoscale from here.")] = None,
    high: Annotated[int | None, Option("--max", metavar="N", help="Autoscale up to here.")] = None,
    app: Annotated[str | None, Option("--app", help="Its application.")] = None,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Set a deployment's replica count or its bounds, until the next deploy. Nothing restarts.

    Example: miniserve scale Greeter 4
    """
    if (count is None) == (low is None and high is None):
        raise ConfigError("give either a COUNT, or --min and --max.")
    client = Client.require(address)
    apps = client.status()["applications"]
    owners = [name for name in apps if deployment in apps[name]["deployments"]]
    if not app and not owners and "/" in deployment:
        app, _, deployment = deployment.partition("/")
    if not app and len(owners) != 1:
        names = [f"{name}/{one}" for name in owners or apps for one in apps[name]["deployments"]]
        fault = "several applications have a deployment" if owners else "there is no deployment"
        raise MiniserveError(f"{fault} {deployment!r}. There are: {', '.join(names) or 'none'}.")
    counts = flags.given(num_replicas=count, min_replicas=low, max_replicas=high)
    action = f"deployments/{quote(deployment, safe='')}/scale"
    _see_through(client, client.alter(app or owners[0], action, **counts), no_wait)
