"""The commands that change what a running instance serves."""

import time
from typing import Annotated
from urllib.parse import quote

from typer import Argument, Option

from miniserve.cli import flags, progress, target
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance.client import Client
from miniserve.instance.deploy_result import DeployResult
from miniserve.instance.waiting import is_being_deleted, wait_for_status

App = Annotated[
    str | None, Argument(metavar="[APP]", help="The application, if there is more than one.")
]


def deploy(
    what: flags.TargetName,
    arguments: flags.Arguments = None,
    name: flags.Name = None,
    route_prefix: flags.RoutePrefix = None,
    app_dir: flags.AppDir = None,
    working_dir: flags.WorkingDir = None,
    runtime_env: flags.RuntimeEnvFile = None,
    runtime_env_json: flags.RuntimeEnvJson = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
    prune: Annotated[bool, Option("--prune", help="Delete the apps that it leaves out.")] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Deploy to a running instance, and wait. It exits with 1 if that failed or was rolled back.

    Example: miniserve deploy hello:app
    """
    env = target.runtime_env(runtime_env, runtime_env_json, working_dir)
    chosen = target.read(
        what, arguments, app_dir, name=name, route_prefix=route_prefix, runtime_env=env
    )
    client = Client.require(address)
    result = chosen.submit(client, prune=prune, dry_run=dry_run)
    if dry_run:
        progress.show_changes(result, is_dry_run=True)
    else:
        _see_through(client, result, no_wait)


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


def restart(
    app: App = None,
    deployment: Annotated[str | None, Option("--deployment", help="Only this one.")] = None,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Replace the replicas with fresh ones of the same code, such as to load new weights.

    Example: miniserve restart default --deployment Ranker
    """
    client = Client.require(address)
    _see_through(
        client, client.alter(app or _only_app(client), "restart", deployment=deployment), no_wait
    )


def rollback(
    app: App = None,
    to: Annotated[int | None, Option("--to", metavar="N", help="A deploy's number.")] = None,
    history: Annotated[bool, Option("--history", help="Only list the deploys.")] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Return to the version that served before, with the code as it was then.

    Example: miniserve rollback default
    """
    client = Client.require(address)
    app = app or _only_app(client)
    if not history:
        _see_through(client, client.alter(app, "rollback", to=to), no_wait)
        return
    client.get("events", app=app, limit=1)  # It refuses an unknown name, and lists the known.
    for one in client.status()["applications"].get(app, {}).get("deploys", ()):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(one["time"]))
        outcome = one["outcome"].replace("_", " ")
        print(f"{one['number']:>3}  {when}  {one['version']}  {outcome}")


def delete(
    app: Annotated[str, Argument(metavar="APP")],
    yes: Annotated[bool, Option("--yes", "-y", hidden=True)] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Drain an application and remove it, with its history.

    Example: miniserve delete default
    """
    client = Client.require(address)
    client.delete(app)
    if not no_wait:
        wait_for_status(client, lambda status: not is_being_deleted(status, app))
    progress.say(f"{app}: {'being ' if no_wait else ''}deleted")


def _only_app(client: Client) -> str:
    names: list[str] = list(client.status()["applications"])
    if len(names) != 1:
        raise MiniserveError(f"name an application. There are: {', '.join(names) or 'none'}.")
    return names[0]


def _see_through(client: Client, result: DeployResult, no_wait: bool) -> None:
    progress.show_changes(result)
    if no_wait:
        return
    try:
        status = progress.follow(client, result)
    except KeyboardInterrupt:
        progress.say("\nThe change goes on. See `miniserve status`, or `miniserve rollback`.")
        raise
    for name in result["applications"]:
        app, url = status["applications"][name], progress.app_url(client, status, name)
        if app["status"] == "UNHEALTHY":
            progress.warn(f"{name} is unhealthy. {app['message']}")
        progress.say(f"{name}: version {app['version']} is running{f' at {url}' if url else ''}")
        if app["watched_for_s"]:
            progress.say(
                f"{name}: it is watched for {app['watched_for_s']:.0f} s more, and is rolled back "
                "if two of its replicas fail."
            )
