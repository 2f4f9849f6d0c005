"""An extra archive: own code that the archive of the application's folder lacks.

That is code in other places, and the folder's own extension modules, zip files and hidden folders.
Its entries are laid out as in a `Tree`, beside a manifest that says how to import them.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from miniserve.app import archive
from miniserve.app.snapshot.tree import FILES, Tree


@dataclass
class ExtraCode:
    """What the archive holds. Paths are absolute, except for modules inside a working_dir."""

    files: dict[str, archive.File | archive.Link] = field(default_factory=dict)
    packages: set[str] = field(default_factory=set)
    """As in `Tree.complete_folders`."""
    modules: dict[str, list[str]] = field(default_factory=dict)
    """As in `Tree.modules`."""

    def __bool__(self) -> bool:
        return bool(self.files or self.modules)

    def changed_at(self) -> float:
        """The time of the last change to any file. No copying tool can set a ctime back."""
        return max(map(os.path.getctime, filter(os.path.exists, self.files)), default=0)

    def pack(self) -> bytes:
        entries: dict[str, archive.Entry] = {}
        for path, entry in self.files.items():
            entries[FILES + path] = entry
        fields = {"packages": sorted(self.packages), "modules": self.modules}
        manifest = json.dumps(fields, sort_keys=True)
        # The name differs between archives, so that several can be unpacked into one tree.
        entries[archive.blob_name(manifest.encode()) + ".json"] = manifest
        return archive.write_zip(entries)


def read_manifests(tree: Tree, app_folder: str) -> None:
    """Add to `tree` what the manifests in its root say."""
    for file in sorted(Path(tree.root).glob("*.json")):
        manifest = json.loads(file.read_text())
        tree.complete_folders.extend(manifest["packages"])
        for name, paths in manifest["modules"].items():
            tree.modules[name] = [os.path.normpath(Path(app_folder, path)) for path in paths]
