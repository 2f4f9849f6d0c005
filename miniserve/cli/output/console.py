"""Prints lines for people. They can hold text from users and clients, so controls are escaped."""

import sys
import time

from miniserve.instance.client import Client, Json, url_of
from miniserve.instance.terminal import escape_controls


def say(text: str) -> None:
    print(escape_controls(text))


def say_on_stderr(text: str) -> None:
    print(escape_controls(text), file=sys.stderr)


def warn(*warnings: str) -> None:
    for text in warnings:
        say_on_stderr(f"Warning: {text}")


def format_time(epoch_s: float, pattern: str = "%H:%M:%S") -> str:
    return time.strftime(pattern, time.localtime(epoch_s))


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:  # From here up, three digits of milliseconds would print as 1e+03.
        return f"{round(seconds * 1000, 2):.3g} ms"
    if seconds < 999.5:
        return f"{seconds:.3g} s"
    return f"{seconds:,.0f} s"


def say_with_time(epoch_s: float, subject: str, message: str) -> None:
    """Print a line of the form `TIME  SUBJECT  MESSAGE`. The subject may be empty."""
    parts = [format_time(epoch_s), subject, message]
    say("  ".join(part for part in parts if part))


def show_event(event: Json) -> None:
    say_with_time(event["time"], event_subject(event), event["message"])


def event_subject(event: Json) -> str:
    """Return `APP/DEPLOYMENT` or `APP`. It is empty for an event of the whole instance."""
    names = [event["app"], event["deployment"]]
    return "/".join(name for name in names if name)


def app_url(client: Client, status: Json, app_name: str) -> str | None:
    """Return the URL at which this machine reaches an application, if it serves HTTP."""
    route_prefix: str | None = status["applications"][app_name]["route_prefix"]
    if route_prefix is None or status["proxy_location"] == "Disabled":
        return None
    return proxy_url(client, status) + route_prefix


def proxy_url(client: Client, status: Json) -> str:
    """Return the URL, without a path, at which this machine reaches the head's proxy."""
    http_options = status["http_options"]
    host = http_options["host"] if client.is_local else client.host
    uses_tls = bool(http_options["ssl_certfile"])
    return url_of(host, http_options["port"], uses_tls)
