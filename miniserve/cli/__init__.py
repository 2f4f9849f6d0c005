"""The `miniserve` command. Exit codes: 0 done, 1 failed, 2 bad usage or config."""

import importlib
import json
import os
import sys

from miniserve import __version__
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance.terminal import escape_controls

# By panel of the help: each command, and the module that has the function of its name.
_COMMANDS = {
    "Serve": ("run", "start", "worker", "shutdown"),
    "Change": ("deploy", "scale", "restart", "rollback", "delete"),
    "Look": ("status", "events", "logs", "dashboard"),
    "Write files": ("build", "config", "manifests"),
    "Measure": ("load", "simulate"),
}
_ABSENT_FLAGS = ("--grpc-", "--metrics-export-port", "--non-blocking")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        _dispatch(sys.argv[1:])
    except MiniserveError as error:
        print(f"Error: {escape_controls(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except BrokenPipeError:  # Such as `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        print(f"miniserve {__version__}")
        return
    if arguments == ["status", "--json"]:  # Scripts poll it, and typer would be most of its time.
        from miniserve.instance.client import Client

        print(json.dumps(Client.require().status(), indent=2))
        return
    for flag in arguments:
        if flag.startswith(_ABSENT_FLAGS):
            raise ConfigError(
                f"miniserve has no {flag.partition('=')[0]}. It serves HTTP and handles, has its "
                "metrics on the admin port, and runs in the background with `start --detach`."
            )
    joins = "MINISERVE_ADDRESS" in os.environ or any(
        one.startswith(("--address", "-a")) for one in arguments
    )
    if arguments[:1] == ["run"] and not joins and not {"-h", "--help"} & set(arguments):
        from miniserve.instance.launch import start_ahead

        start_ahead()
    import typer

    app = typer.Typer(
        help="Serve Python models: autoscaled, updated without downtime, and load-tested.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)
    known = [(name, name, panel) for panel in _COMMANDS for name in _COMMANDS[panel]]
    # Only the chosen command is imported, which keeps every command quick to start.
    for name, module, panel in [one for one in known if [one[0]] == arguments[:1]] or known:
        function = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        app.command(name, rich_help_panel=panel)(function)
    app(arguments, prog_name="miniserve")
