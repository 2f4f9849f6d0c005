"""`miniserve build`: writes a config file from code, without a running instance."""

import os
import tempfile
from typing import Annotated

from typer import Argument

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.submission import Submission, read_submission
from miniserve.cli.output.config_file import write_config
from miniserve.exceptions import ConfigError
from miniserve.instance.client import Client, Json
from miniserve.instance.launch import WorkerProcess


def build(
    targets: Annotated[list[str], Argument(metavar="MODULE:APP... [KEY=VALUE]...")],
    app_dir: flags.AppDir = None,
    output: flags.OutputPath = None,
) -> None:
    """Write a config file for these applications, with the options that their code sets.

    Example: miniserve build hello:app -o serve.yaml
    """
    arguments = [word for word in targets if "=" in word]
    submissions = [read_submission(word, arguments, app_dir) for word in targets if "=" not in word]
    if not submissions or any(submission.config_file for submission in submissions):
        raise ConfigError("build takes one or more import paths or Python files.")
    config = _build_in_temporary_instance(_combine(submissions))
    write_config(config, output)


def _combine(submissions: list[Submission]) -> Submission:
    """Put single applications into one config, under the names app1, app2 and so on."""
    apps = []
    folders = []
    for number, submission in enumerate(submissions, start=1):
        name = f"app{number}"
        route_prefix = f"/{name}" if len(submissions) > 1 else "/"
        [app] = submission.config["applications"]
        apps.append({"name": name, "route_prefix": route_prefix, **app})
        folders += submission.folders
    return Submission({"applications": apps}, folders)


def _build_in_temporary_instance(submission: Submission) -> Json:
    """Only a builder imports the user's code, and a builder is a child of a worker."""
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(MINISERVE_HOME=home, MINISERVE_ADDRESS="")
        node = WorkerProcess(proxy_location="Disabled", admin_port=0)
        try:
            node.wait_until_ready()
            return submission.build(Client.require())
        finally:
            node.kill()
