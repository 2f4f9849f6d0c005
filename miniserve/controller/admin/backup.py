"""The route that `miniserve backup` downloads the store from."""

import os
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

import anyio.to_thread
from starlette.responses import Response, StreamingResponse

from miniserve.controller.admin.routing import API, route
from miniserve.exceptions import MiniserveError
from miniserve.instance import home, store_file
from miniserve.instance.settings import NodeSettings

_PIECE_BYTES = 2**20


class BackupRoutes:
    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings

    @route("GET", API + "/backup")
    async def backup(self) -> Response:
        """A consistent copy of `state.db`, with every application's code, history and env_vars."""
        copy = await anyio.to_thread.run_sync(self._make_copy)
        headers = {"content-length": str(os.fstat(copy.fileno()).st_size)}
        return StreamingResponse(_pieces(copy), 200, headers, "application/vnd.sqlite3")

    def _make_copy(self) -> BinaryIO:
        """The file has no name any more, so it takes no space once it is closed."""
        store = os.path.join(self._settings.state_folder, home.STORE_FILE)
        try:
            with tempfile.NamedTemporaryFile(dir=self._settings.folder) as draft:
                store_file.copy(store, draft.name)
                return open(draft.name, "rb")
        except OSError as error:
            raise MiniserveError(f"cannot copy {store}: {error}.") from None


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
