"""The flags that several commands share."""

import json
import math
import os
from typing import Annotated, Any

from typer import Argument, Option

from miniserve.exceptions import ConfigError

Address = Annotated[
    str | None,
    Option("--address", "-a", metavar="HOST:PORT", help="An instance other than MINISERVE_HOME's."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
NoWait = Annotated[bool, Option("--no-wait", help="Return once the change is stored.")]

TargetName = Annotated[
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
WorkingDir = Annotated[
    str | None, Option("--working-dir", metavar="DIR", help="A folder to copy to every node.")
]
RuntimeEnvFile = Annotated[
    str | None, Option("--runtime-env", metavar="FILE", help="A runtime_env, as YAML.")
]
RuntimeEnvJson = Annotated[
    str | None, Option("--runtime-env-json", metavar="JSON", help="A runtime_env, as JSON.")
]

Host = Annotated[
    str | None,
    Option("--host", "--http-host", metavar="HOST", help="Where to listen (default: 127.0.0.1)."),
]
Port = Annotated[
    int | None,
    Option(
        "--port",
        "--http-port",
        min=0,
        max=65535,
        metavar="PORT",
        help="For HTTP (default: 8000; 0 picks one).",
    ),
]
AdminPort = Annotated[
    int | None,
    Option(
        "--admin-port",
        min=0,
        max=65535,
        metavar="PORT",
        help="For the admin API and for workers (default: 8265).",
    ),
]
AdminHost = Annotated[
    str | None, Option("--admin-host", metavar="HOST", help="For the admin port (default: --host).")
]
AdvertiseHost = Annotated[
    str | None, Option("--advertise-host", metavar="HOST", help="How other nodes reach this one.")
]
Proxies = Annotated[
    int, Option("--proxies", min=1, max=256, metavar="N", help="Proxy processes on the one port.")
]
RequestTimeout = Annotated[
    float | None,
    Option("--request-timeout", metavar="SECONDS", help="Queue time included; then 408."),
]
AccessLog = Annotated[
    str | None, Option("--access-log", metavar="FILE", help="Append a JSON line for each request.")
]
Resources = Annotated[
    str | None,
    Option(
        "--resources", metavar="JSON", help='In place of what is detected: {"CPU": 4, "GPU": 1}.'
    ),
]
TlsCert = Annotated[
    str | None,
    Option("--tls-cert", metavar="FILE", help="Puts the admin port and links under TLS."),
]
TlsKey = Annotated[str | None, Option("--tls-key", metavar="FILE", help="That certificate's key.")]
TlsCa = Annotated[
    str | None, Option("--tls-ca", metavar="FILE", help="Who signed it (default: itself).")
]


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def absolute(path: str | None) -> str | None:
    return path and os.path.abspath(path)


def json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag} should be a JSON object, in braces.")
    return value


def resources(text: str | None) -> dict[str, float]:
    amounts = json_object(text or "{}", "--resources")
    for name, amount in amounts.items():
        if type(amount) not in (int, float) or not 0 <= amount < math.inf:
            raise ConfigError(f"--resources: {name} should be a number from 0 up, got {amount!r}.")
        if name.lower() in ("cpu", "cpus", "num_cpus", "gpu", "gpus", "num_gpus") and name not in (
            "CPU",
            "GPU",
        ):
            raise ConfigError(f"--resources: write {name!r} as 'CPU' or 'GPU'.")
    return amounts


App = Annotated[
    str | None, Argument(metavar="[APP]", help="The application, if there is more than one.")
]
