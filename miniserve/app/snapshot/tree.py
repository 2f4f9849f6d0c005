"""A snapshot as it lies on a node: `/srv/shop/main.py` is at `<root>/files/srv/shop/main.py`."""

import os
from typing import NamedTuple

FILES = "files"
"""The folder of the copies, in a tree and in an extra archive. Manifests lie beside it."""


class Tree(NamedTuple):
    """Maps original paths to copies. The fields are JSON values, since children inherit them."""

    root: str
    complete_folders: list[str]
    """The original folders of which every Python file was copied."""
    modules: dict[str, list[str]]
    """The file or the folders of each module that `sys.path` may not lead to on this node."""
    original_cwd: str
    """The application's current folder, which this node may lack."""
    started_at: float
    """The Unix time at which the replica or the builder started."""

    def place_of(self, path: str) -> str:
        """Where the copy of an original path would be."""
        return os.path.join(self.root, FILES) + os.path.abspath(path)

    def original_of(self, copy: str) -> str:
        return copy.removeprefix(os.path.join(self.root, FILES))

    def has_file(self, path: str) -> bool:
        return os.path.isfile(self.place_of(path))

    def has_folder(self, path: str) -> bool:
        return os.path.isdir(self.place_of(path))

    def is_complete(self, folder: str) -> bool:
        """True if the snapshot has all the Python files that this folder had."""
        for top in self.complete_folders:
            # An archive leaves hidden folders out, apart from the modules that are imported there.
            is_hidden = f"{os.sep}." in folder.removeprefix(top)
            if is_within(folder, top) and not is_hidden:
                return self.has_folder(folder)
        return False

    def is_generated(self, path: str) -> bool:
        """True for a file on the disk that was written after the process started."""
        return os.path.getctime(path) >= self.started_at


def is_within(path: str, folder: str) -> bool:
    """True if `path` is `folder` or lies below it. Both are absolute and normalised."""
    return path == folder or path.startswith(os.path.join(folder, ""))
