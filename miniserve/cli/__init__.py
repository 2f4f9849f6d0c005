"""The `miniserve` command.

Each subcommand is a function in the module of the same name, and typer reads its flags from the
signature. `inputs/` reads what the user typed, and `output/` writes what is printed.
`foreground.py` and `systemd.py` serve the commands that run until Ctrl-C, and
`checks.py` runs the command of `deploy --check`.

A command imports only what it needs, often inside its function, so that it starts quickly.
The exit code is 0 for success, 1 for failure, and 2 for bad usage or a bad config.
"""

import importlib
import json
import os
import sys

from miniserve import __version__
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance.terminal import escape_controls

# The commands, by the panel in which `--help` lists them.
_COMMANDS = {
    "Serve": ("run", "start", "worker", "shutdown"),
    "Change": ("deploy", "promote", "scale", "restart", "rollback", "delete"),
    "Look": ("status", "events", "logs", "errors", "slowest", "stacks", "dashboard"),
    "Write files": ("build", "config", "manifests", "backup"),
    "Measure": ("load", "simulate"),
}
# Prefixes of Ray Serve's flags that miniserve does not have.
_UNSUPPORTED_FLAGS = ("--metrics-export-port", "--non-blocking")


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        # A closed one must be taken, or a socket would get its number.
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, open(descriptor, "r+", closefd=False))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        _dispatch(sys.argv[1:])
    except MiniserveError as error:
        print(f"Error: {escape_controls(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python flushes stdout as it exits, which
        # would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        print(f"miniserve {__version__}")
        return
    if arguments == ["status", "--json"]:
        # Scripts poll this, and importing typer would be most of its time.
        from miniserve.instance.client import Client

        print(json.dumps(Client.require().status(), indent=2))
        return
    _refuse_unsupported_flags(arguments)
    if _may_start_instance(arguments):
        from miniserve.instance.launch import start_ahead

        start_ahead()
    _run_with_typer(arguments)


def _refuse_unsupported_flags(arguments: list[str]) -> None:
    for argument in arguments:
        if argument.startswith(_UNSUPPORTED_FLAGS):
            flag = argument.partition("=")[0]
            raise ConfigError(
                f"miniserve has no {flag}. It has its "
                "metrics on the admin port, and runs in the background with `start --detach`."
            )


def _may_start_instance(arguments: list[str]) -> bool:
    """True for a `run` that does not ask for help or name an instance to join."""
    if arguments[:1] != ["run"] or "-h" in arguments or "--help" in arguments:
        return False
    if "MINISERVE_ADDRESS" in os.environ:
        return False
    return not any(argument.startswith(("--address", "-a")) for argument in arguments)


def _run_with_typer(arguments: list[str]) -> None:
    import typer

    app = typer.Typer(
        help="Serve Python models: autoscaled, updated without downtime, and load-tested.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Without a callback, typer makes an app's only command the whole program.
    app.callback()(lambda: None)

    panel_by_command = {name: panel for panel, names in _COMMANDS.items() for name in names}
    names = list(panel_by_command)
    if arguments and arguments[0] in names:
        names = [arguments[0]]  # The other commands need not be imported.
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        app.command(name, rich_help_panel=panel_by_command[name])(getattr(module, name))
    app(arguments, prog_name="miniserve")
