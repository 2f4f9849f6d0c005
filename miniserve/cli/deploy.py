"""`miniserve deploy`: sends a target to a running instance, and follows the rollout."""

from typing import Annotated

from typer import Option

from miniserve.cli.checks import Check, run_checks
from miniserve.cli.inputs import flags, release_flags
from miniserve.cli.inputs.submission import read_runtime_env, read_submission
from miniserve.cli.output.progress import follow_rollout, follow_to_verdict, show_changes
from miniserve.exceptions import ConfigError
from miniserve.instance.client import Client


def deploy(
    target: flags.Target,
    arguments: flags.Arguments = None,
    name: flags.Name = None,
    route_prefix: flags.RoutePrefix = None,
    api_keys_file: flags.ApiKeysFile = None,
    app_dir: flags.AppDir = None,
    working_dir: flags.WorkingDir = None,
    runtime_env: flags.RuntimeEnvFile = None,
    runtime_env_json: flags.RuntimeEnvJson = None,
    canary: release_flags.Canary = None,
    step_duration: release_flags.StepDuration = None,
    check_command: release_flags.Check = None,
    check_timeout: release_flags.CheckTimeout = None,
    verify: release_flags.Verify = False,
    message: release_flags.Message = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
    prune: Annotated[bool, Option("--prune", help="Delete the apps that it leaves out.")] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Deploy to a running instance, and wait. It exits with 1 if that failed or was rolled back.

    Example: miniserve deploy hello:app
    """
    options = flags.without_none(
        canary=release_flags.read_canary(canary, step_duration),
        message=release_flags.read_message(message),
    )
    check_timeout_s = release_flags.read_check_timeout(check_command, check_timeout)
    if no_wait and check_command:
        raise ConfigError("--check has to wait for the new version, so leave out --no-wait.")
    if no_wait and verify:
        raise ConfigError("--verify has to wait for the verdict, so leave out --no-wait.")
    env = read_runtime_env(runtime_env, runtime_env_json, working_dir)
    submission = read_submission(
        target,
        arguments,
        app_dir,
        name=name,
        route_prefix=route_prefix,
        runtime_env=env,
        api_keys_file=flags.absolute_path(api_keys_file),
    )
    check = None
    if check_command:
        check = Check(check_command, check_timeout_s)
        options["check_timeout_s"] = check.controller_timeout_s(len(submission.app_names))

    client = Client.require(address)
    result = submission.deploy(client, options, prune=prune, dry_run=dry_run)
    show_changes(result, is_dry_run=dry_run)
    if dry_run or no_wait:
        return
    if check:
        run_checks(client, result, check)
    if verify:
        follow_to_verdict(client, result)
    else:
        follow_rollout(client, result)
