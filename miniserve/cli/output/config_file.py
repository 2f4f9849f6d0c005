"""Writes the config file that `build` or `config` has made."""

import sys
from pathlib import Path

from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Json


def write_config(config: Json, path: Path | None) -> None:
    """Write the config as YAML to `path`, or to stdout if there is none."""
    from miniserve.config.yaml_file import dump

    text = dump(config)
    if path is None:
        sys.stdout.write(text)
        return
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise MiniserveError(f"cannot write {path}: {error.strerror}.") from None
