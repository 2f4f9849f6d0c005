"""The flags and arguments that several commands share, and functions that read their values.

The flags that set up a node are in `instance_flags.py`.
"""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from miniserve.exceptions import ConfigError
from miniserve.instance.client import MAX_RECORDS

Address = Annotated[
    str | None,
    Option("--address", "-a", metavar="HOST:PORT", help="An instance other than MINISERVE_HOME's."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
NoWait = Annotated[bool, Option("--no-wait", help="Return once the change is stored.")]
OptionalApp = Annotated[
    str | None, Argument(metavar="[APP]", help="The application, if there is more than one.")
]
OnlyApp = Annotated[str | None, Option("--name", "-n", help="Only this application.")]
OutputPath = Annotated[
    Path | None, Option("--output-path", "-o", metavar="FILE", help="In place of stdout.")
]

# What to deploy.

Target = Annotated[
    str, Argument(metavar="TARGET", help="MODULE:APP, FILE.py, FILE.py:APP or CONFIG.yaml.")
]
Arguments = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="For a function that builds the app.")
]
AppDir = Annotated[
    str | None, Option("--app-dir", "-d", metavar="DIR", help="The folder to import from.")
]
Name = Annotated[str | None, Option("--name", help="The application's name (default: default).")]
RoutePrefix = Annotated[
    str | None,
    Option("--route-prefix", metavar="PATH", help="The path that it serves (default: /)."),
]
ApiKeysFile = Annotated[
    str | None,
    Option("--api-keys-file", metavar="FILE", help="Require one of its keys as a bearer token."),
]
WorkingDir = Annotated[
    str | None, Option("--working-dir", metavar="DIR", help="A folder to copy to every node.")
]
RuntimeEnvFile = Annotated[
    str | None, Option("--runtime-env", metavar="FILE", help="A runtime_env, as YAML.")
]
RuntimeEnvJson = Annotated[
    str | None, Option("--runtime-env-json", metavar="JSON", help="A runtime_env, as JSON.")
]

# Which events or log lines to print.

AppFilter = Annotated[str | None, Option("--app", "--name", help="Only this application's.")]
DeploymentFilter = Annotated[str | None, Option("--deployment", help="Only this deployment's.")]
Follow = Annotated[
    bool, Option("--follow", "-f", help="Go on until Ctrl-C. JSON is then one object a line.")
]
Tail = Annotated[
    int, Option("--tail", min=1, max=MAX_RECORDS, metavar="N", help="How many of the latest.")
]

_CPU_AND_GPU_SPELLINGS = ("cpu", "cpus", "num_cpus", "gpu", "gpus", "num_gpus")


def without_none(**values: Any) -> dict[str, Any]:
    """Drop the values of flags that were not given."""
    return {key: value for key, value in values.items() if value is not None}


def absolute_path(path: str | None) -> str | None:
    if not path:
        return path
    return os.path.abspath(path)


def parse_json_object(text: str | None, flag: str) -> dict[str, Any]:
    """Parse a flag's value. A flag that was not given counts as an empty object."""
    if not text:
        return {}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag} should be a JSON object, in braces.")
    return value


def parse_resources(text: str | None) -> dict[str, float]:
    """Parse the value of `--resources`."""
    amounts = parse_json_object(text, "--resources")
    for name, amount in amounts.items():
        if type(amount) not in (int, float) or not 0 <= amount < math.inf:
            raise ConfigError(f"--resources: {name} should be a number from 0 up, got {amount!r}.")
        # Another spelling would silently declare a custom resource.
        if name.lower() in _CPU_AND_GPU_SPELLINGS and name not in ("CPU", "GPU"):
            raise ConfigError(f"--resources: write {name!r} as 'CPU' or 'GPU'.")
    return amounts
