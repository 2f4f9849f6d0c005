"""`miniserve backup`: writes a consistent copy of an instance's store."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument

from miniserve.cli.inputs import flags
from miniserve.cli.output.console import say
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home, store_file
from miniserve.instance.client import Client, NotFoundError


def backup(
    file: Annotated[Path, Argument(help="The file to write, or a folder for state.db.")],
    address: flags.Address = None,
) -> None:
    """Copy the applications, with their code and history. The instance may be running.

    Example: miniserve backup /backups/state.db
    """
    store = Path(home.path(), home.STORE_FILE)
    if file.is_dir():
        file = file / home.STORE_FILE
    if file.resolve() == store.resolve():
        raise ConfigError(f"{file} is the store itself. Name another file.")
    if file.exists() and not file.is_file():
        raise ConfigError(f"{file} is not an ordinary file. Name another.")
    client = Client.find(address)
    if client is None and not store.exists():
        raise MiniserveError(f"no instance is running in {home.path()}, and it has no store.")
    try:
        _write_atomically(file, client, store)
    except OSError as error:
        raise MiniserveError(f"cannot write {file}: {error.strerror}.") from None
    say(f"Wrote {file} ({file.stat().st_size / 2**20:,.1f} MiB). It holds any env_vars.")


def _write_atomically(file: Path, client: Client | None, store: Path) -> None:
    """An earlier backup of that name stays until the new one is complete."""
    descriptor, draft = tempfile.mkstemp(prefix=f".{file.name}.", dir=file.parent)
    try:
        with open(descriptor, "wb") as output:
            if client is None:
                store_file.copy(str(store), draft)
            else:
                output.writelines(_download(client))
            output.flush()
            os.fsync(descriptor)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)


def _download(client: Client) -> Iterator[bytes]:
    try:
        yield from client.download("backup")
    except NotFoundError:
        raise MiniserveError(
            f"the instance at {client.url} runs an earlier release of miniserve, which cannot make "
            "a backup. Stop it, and then run this command on its machine."
        ) from None
