"""`miniserve deploy`: sends a target to a running instance, and follows the rollout."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.submission import read_runtime_env, read_submission
from miniserve.cli.output.progress import show_changes, show_rollout
from miniserve.instance.client import Client


def deploy(
    target: flags.Target,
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
    env = read_runtime_env(runtime_env, runtime_env_json, working_dir)
    submission = read_submission(
        target, arguments, app_dir, name=name, route_prefix=route_prefix, runtime_env=env
    )
    client = Client.require(address)
    result = submission.deploy(client, prune=prune, dry_run=dry_run)
    if dry_run:
        show_changes(result, is_dry_run=True)
    else:
        show_rollout(client, result, no_wait=no_wait)
