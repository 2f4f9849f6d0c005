"""Fetching the archive that a URI names, and unpacking it within a working_dir's limits.

It is fetched once, at deploy. The snapshot then holds its files, like those of a local folder.
"""

import base64
import http.client
import lzma
import os
import stat
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from miniserve.app.archive import MAX_FILES, MAX_WORKING_DIR_BYTES
from miniserve.app.uris import without_credentials
from miniserve.exceptions import ConfigError

_TIMEOUT_S = 60
_CHUNK_BYTES = 2**20
_CLOUD_SCHEMES = ("s3", "gs", "gcs", "az", "azure", "abfs", "abfss")
_TOKEN_VARIABLE = "RAY_RUNTIME_ENV_BEARER_TOKEN"
_TOO_LARGE = f"it is too large: the limit is {MAX_WORKING_DIR_BYTES // 2**20} MiB"
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


class _Member(NamedTuple):
    name: str
    content: IO[bytes] | None = None
    is_executable: bool = False
    link_target: str | None = None


def local_path(uri: str) -> str | None:
    """The path that a `file` or `local` URI names."""
    parts = urlsplit(uri)
    if parts.scheme not in ("file", "local"):
        return None
    return unquote(parts.path)


def fetch(uri: str, folder: Path) -> None:
    """Unpack the archive into an empty folder. Raises ConfigError, which has no credentials."""
    try:
        with _open(uri) as source, tempfile.TemporaryFile() as copy:
            _copy(source, copy, MAX_WORKING_DIR_BYTES)
            _unpack(copy, folder)
    except ConfigError as error:
        cause = str(error)
    except _DAMAGE as error:
        cause = f"it is damaged, or is no zip or tar archive ({str(error).splitlines()[0]})"
    except (OSError, ValueError, ImportError, http.client.HTTPException) as error:
        cause = _without_secrets(str(error), uri)
    else:
        return
    raise ConfigError(f"cannot use {without_credentials(uri)}: {cause.rstrip('.')}.")


def _without_secrets(text: str, uri: str) -> str:
    parts = urlsplit(uri)
    for secret in filter(None, (parts.query, parts.password, parts.username)):
        text = text.replace(secret, "***")
    return text


def _open(uri: str) -> Any:
    parts = urlsplit(uri)
    path = local_path(uri)
    if path is not None:
        return open(path, "rb")
    if parts.scheme in _CLOUD_SCHEMES:
        return _open_in_cloud(uri)
    if parts.scheme not in ("http", "https"):
        raise ConfigError(
            f"the scheme should be https, http, file, local, {', '.join(_CLOUD_SCHEMES)}"
        )

    request = urllib.request.Request(
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    )
    # An unredirected header does not follow the request to another server.
    if parts.username is not None:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(login).decode()}"
        )
    elif os.environ.get(_TOKEN_VARIABLE):
        request.add_unredirected_header("Authorization", f"Bearer {os.environ[_TOKEN_VARIABLE]}")
    response = urllib.request.urlopen(request, timeout=_TIMEOUT_S)
    if (response.length or 0) > MAX_WORKING_DIR_BYTES:
        response.close()
        raise ConfigError(_TOO_LARGE)
    return response


def _open_in_cloud(uri: str) -> Any:
    try:
        import fsspec
    except ImportError:
        raise ConfigError("it needs fsspec, and its driver, such as s3fs, gcsfs or adlfs") from None
    scheme, _, rest = uri.partition("://")
    try:
        return fsspec.open(f"{scheme.replace('azure', 'az')}://{rest}", "rb").open()
    except Exception as error:  # Each driver has errors of its own.
        raise OSError(f"{type(error).__name__}: {error}") from None


def _copy(source: IO[bytes], destination: IO[bytes], limit: int) -> int:
    """Return the size. An archive's own claims about sizes are not trusted."""
    size = 0
    while chunk := source.read(_CHUNK_BYTES):
        size += len(chunk)
        if size > limit:
            raise ConfigError(_TOO_LARGE)
        destination.write(chunk)
    return size


def _unpack(archive: IO[bytes], folder: Path) -> None:
    members = _zip_members(archive) if zipfile.is_zipfile(archive) else _tar_members(archive)
    room = MAX_WORKING_DIR_BYTES
    links = {}
    for count, member in enumerate(members, 1):
        if count > MAX_FILES:
            raise ConfigError(f"it is too large: the limit is {MAX_FILES:,} files")
        name = PurePosixPath(member.name.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise ConfigError(f"its entry {member.name!r} would land outside its folder")
        if "__MACOSX" in name.parts or name.name == ".DS_Store":
            continue
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.content is None:
            links[path] = member.link_target or ""
            continue
        with open(path, "wb") as file:
            room -= _copy(member.content, file, room)
        path.chmod(0o755 if member.is_executable else 0o644)

    # Links come last, so that no file is written through one.
    for path, target in links.items():
        if os.path.realpath(path.parent) == str(path.parent):
            path.symlink_to(target)
    for path in links:
        if not Path(os.path.realpath(path)).is_relative_to(folder):
            name = PurePosixPath(path.relative_to(folder))
            raise ConfigError(f"its link {str(name)!r} leads outside its folder")


def _zip_members(archive: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as opened:
        for info in opened.infolist():
            mode = info.external_attr >> 16
            if info.is_dir():
                continue
            with opened.open(info) as content:
                if stat.S_ISLNK(mode):
                    yield _Member(info.filename, link_target=os.fsdecode(content.read(4096)))
                else:
                    yield _Member(info.filename, content, bool(mode & stat.S_IXUSR))


def _tar_members(archive: IO[bytes]) -> Iterator[_Member]:
    archive.seek(0)
    with tarfile.open(fileobj=archive) as opened:
        for count, info in enumerate(opened):
            if count > 2 * MAX_FILES:  # Folders count too, since each takes time to read.
                raise ConfigError(f"it is too large: the limit is {MAX_FILES:,} files")
            if info.issym():
                yield _Member(info.name, link_target=info.linkname)
            elif info.islnk() and info.linkname not in opened.getnames():
                raise ConfigError(f"its link {info.name!r} leads outside its folder")
            elif info.isfile() or info.islnk():
                yield _Member(info.name, opened.extractfile(info), bool(info.mode & stat.S_IXUSR))


def without_top_folder(folder: Path) -> Path:
    """The archive of a repository has everything inside one folder."""
    entries = list(folder.iterdir())
    if len(entries) == 1 and entries[0].is_dir():
        return entries[0]
    return folder
