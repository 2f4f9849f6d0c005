"""Options as the status shows them: with their defaults filled in, and their secrets hidden."""

from typing import Any

from miniserve.app.uris import without_credentials
from miniserve.config.base import Options

Json = dict[str, Any]

_HIDDEN = "(hidden)"


def with_defaults(options: Options) -> Json:
    """Every option with the value in force. `model_dump` would leave out the unset ones."""
    values = {}
    for name, value in options:
        if isinstance(value, Options):
            values[name] = with_defaults(value)
        else:
            values[name] = value
    return values


def redacted(value: Any) -> Any:
    """A copy of a JSON value without `env_vars`' values, the TLS password or URIs' logins."""
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if not isinstance(value, dict):
        return value
    shown = {key: redacted(item) for key, item in value.items()}
    if isinstance(value.get("env_vars"), dict):
        shown["env_vars"] = dict.fromkeys(value["env_vars"], _HIDDEN)
    if isinstance(value.get("working_dir"), str):
        shown["working_dir"] = without_credentials(value["working_dir"])
    if isinstance(value.get("py_modules"), list):
        shown["py_modules"] = [without_credentials(str(one)) for one in value["py_modules"]]
    if value.get("ssl_keyfile_password"):
        shown["ssl_keyfile_password"] = _HIDDEN
    return shown
