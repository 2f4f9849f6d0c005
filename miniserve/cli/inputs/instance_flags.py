"""The flags that set up a node."""

import os

from miniserve.cli.inputs import flags
from miniserve.exceptions import ConfigError


def _tls(cert: str | None, key: str | None, authority: str | None) -> dict[str, str | None]:
    if (key or authority) and not cert:
        raise ConfigError("--tls-key and --tls-ca need --tls-cert.")
    files = {"tls_cert": cert, "tls_key": key, "tls_ca": authority}
    for name, path in files.items():
        if path and not os.path.isfile(path):
            raise ConfigError(f"--{name.replace('_', '-')}: there is no file {path}.")
    return {name: flags.absolute(path) for name, path in files.items()}
