"""Turning an entry of `py_modules` into a zip whose root goes on `sys.path`."""

import os
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from miniserve.app import archive
from miniserve.app.snapshot import remote
from miniserve.app.uris import is_uri


def pack_module(entry: str) -> bytes:
    """`entry` is a URI, or the absolute path of a package, a module, a wheel or an archive."""
    path = remote.local_path(entry) if is_uri(entry) else entry
    if path is not None and path.endswith(".py") and os.path.isfile(path):
        return archive.write_zip({os.path.basename(path): archive.File(path)})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        if path is not None and os.path.isdir(path):
            archive.unpack(archive.pack(path, is_working_dir=True), folder / Path(path).name)
        else:
            remote.fetch(entry if path is None else Path(path).as_uri(), folder)
        inner = remote.without_top_folder(folder)
        is_wheel = urlsplit(entry).path.endswith(".whl")
        is_local_package = not is_uri(entry) and os.path.isdir(entry)
        if not (is_wheel or is_local_package or (inner / "__init__.py").exists()):
            folder = inner
        return archive.pack(str(folder), is_working_dir=True)
