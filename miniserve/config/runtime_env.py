"""The options under `runtime_env`, on an application or in a deployment's `ray_actor_options`."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from miniserve._unsupported import UNSUPPORTED, asks_for_nothing
from miniserve.config.base import Options
from miniserve.config.fields import option


def number_to_text(value: Any) -> Any:
    """Write a number or a boolean as JSON does. Any other value is left to be validated."""
    if isinstance(value, int | float):
        return json.dumps(value)
    return value


# The operating system allows no NUL in a variable, and no "=" in its name.
_VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
_VariableValue = Annotated[str, Field(pattern=r"^[^\x00]*$"), BeforeValidator(number_to_text)]


class RuntimeEnv(Options):
    """The environment of an application's processes."""

    place = "inside runtime_env"
    unsupported = UNSUPPORTED["runtime_env"]

    env_vars: dict[_VariableName, _VariableValue] = option(
        {},
        "Environment variables, in which `${NAME}` is the node's variable. "
        "Their values appear in no status or log.",
    )
    working_dir: str | None = option(
        None, "A folder to run in, or the URI of an archive of one. It is copied to every node."
    )
    py_modules: list[str] = option([], "Further packages to import: folders, files or URIs.")
    excludes: list[str] = option(
        [], "Files to leave out of the copy of the application's folder, as gitignore patterns."
    )
    pip: list[str] | str = option(
        [], "Packages for a virtual environment: a list, or a requirements file."
    )

    @field_validator("pip", mode="before")
    @classmethod
    def _unwrap_packages(cls, value: Any) -> Any:
        """Accept Ray's longer form, `pip: {packages: [...]}`, if it asks for nothing more."""
        if not isinstance(value, dict):
            return value
        others = {key: item for key, item in value.items() if key != "packages"}
        if not asks_for_nothing("pip", others):
            raise ValueError("should have no settings other than its packages")
        return value.get("packages") or []
