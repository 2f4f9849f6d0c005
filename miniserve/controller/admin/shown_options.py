"""Options as the status shows them."""

from typing import Any

from miniserve.config.base import Options

Json = dict[str, Any]


def redacted(value: Any) -> Any:
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if not isinstance(value, dict):
        return value
    shown = {key: redacted(item) for key, item in value.items()}
    if isinstance(value.get("env_vars"), dict):
        shown["env_vars"] = dict.fromkeys(value["env_vars"], "(hidden)")
    if value.get("ssl_keyfile_password"):
        shown["ssl_keyfile_password"] = "(hidden)"
    return shown


def _in_force(options: Options) -> Json:
    """Every option, the unset ones with their defaults."""
    return {
        key: _in_force(value) if isinstance(value, Options) else value for key, value in options
    }
