"""The options under `runtime_env`."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.fields import _option


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


class RuntimeEnv(Options):
    """The environment of an application's processes."""

    place = "inside runtime_env"
    unsupported = UNSUPPORTED["runtime_env"]

    env_vars: dict[
        Annotated[str, Field(pattern=r"^[^=\x00]+$")],
        Annotated[str, Field(pattern=r"^[^\x00]*$"), BeforeValidator(_as_text)],
    ] = _option({}, "Environment variables. Their values appear in no status or log.")
    working_dir: str | None = _option(None, "A folder, copied to every node, to run in.")
    pip: list[str] | str = _option([], "Requirements, or a file of them, for a cached environment.")

    @field_validator("pip", mode="before")
    @classmethod
    def _packages(cls, value: Any) -> Any:
        return value["packages"] if isinstance(value, dict) and [*value] == ["packages"] else value

    @field_validator("working_dir")
    @classmethod
    def _local(cls, value: str | None) -> str | None:
        if value and "://" in value:
            raise ValueError("should be a local folder (fetch a remote URI first)")
        return value
