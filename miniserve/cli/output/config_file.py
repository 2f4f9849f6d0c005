"""Writes a config file."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Json

Output = Annotated[
    Path | None, Option("--output-path", "-o", metavar="FILE", help="In place of stdout.")
]


def _write(values: Json, output: Path | None) -> None:
    from miniserve.config.yaml_file import dump

    if output is None:
        sys.stdout.write(dump(values))
        return
    try:
        output.write_text(dump(values), encoding="utf-8")
    except OSError as error:
        raise MiniserveError(f"cannot write {output}: {error.strerror}.") from None
