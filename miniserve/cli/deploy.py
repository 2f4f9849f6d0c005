"""The commands that change what a running instance serves."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs import submission as target
from miniserve.cli.output import progress
from miniserve.cli.output.progress import _see_through
from miniserve.instance.client import Client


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
