"""Gives a builder or a replica its application's `sys.path`, and makes it use the snapshot."""

import os
import sys
import sysconfig
import time

from miniserve.app.snapshot import children, extras, importer, own_code
from miniserve.app.snapshot.tree import Tree, is_within
from miniserve.instance.child import Launch
from miniserve.spec import Source

# The time of a file may be up to a tick of the kernel behind the clock.
_FILE_CLOCK_LAG_S = 0.02


def activate(source: Source, launch: Launch) -> Tree:
    """Make this process and its children import the code of `source`, from its copies."""
    app_folder = launch.archive or source.folder
    tree = Tree(
        root=launch.tree or "",
        complete_folders=[],
        modules={},
        original_cwd=launch.archive or source.cwd,
        started_at=time.time() - _FILE_CLOCK_LAG_S,
    )
    if source.archive and not source.is_working_dir:
        tree.complete_folders.append(app_folder)
    if tree.root:
        extras.read_manifests(tree, app_folder)
        importer.install(tree)
    search_path = _search_path(source, app_folder, has_named_modules=bool(tree.modules))
    search_path[:0] = launch.py_modules
    sys.path[:] = dict.fromkeys(filter(None, [app_folder, *search_path]))

    script_files = None
    if launch.pickled and launch.definitions:
        script_files = [launch.pickled, launch.definitions]
    if tree.root or launch.archive or launch.py_modules or script_files:
        # As under plain Python, a child does not inherit the folder of its parent's main module.
        children.pass_on(tree, search_path, script_files)
    return tree


def use_libraries_only(source: Source) -> None:
    """Give a template the `sys.path` of a replica, without the folders that a version has."""
    sys.path[:] = _search_path(source.model_copy(update={"sys_path": library_path(source)}), "")


def library_path(source: Source) -> list[str]:
    """The folders with libraries that `source` adds to those of the node's Python."""
    return [entry for entry in source.sys_path if own_code.is_library_folder(entry)]


def _search_path(source: Source, app_folder: str, *, has_named_modules: bool = False) -> list[str]:
    """The user's own folders, then the libraries of the Python that deployed, and this one's."""
    deployed = [_moved(entry, source, app_folder) for entry in source.sys_path]
    entries = own_code.leading_own_entries(deployed)
    if source.pip:
        entries += filter(own_code.is_standard_library_folder, sys.path)
        entries += [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    if has_named_modules:
        entries.append(importer.NAMED_MODULES_ENTRY)
    if source.pip:
        # pip does not install a pinned package that the node's Python has in that version.
        entries += sys.path
    entries += deployed + sys.path
    return list(dict.fromkeys(entries))  # Keeps the first of each.


def _moved(entry: str, source: Source, app_folder: str) -> str:
    """An entry of PYTHONPATH that lies in a working_dir means that folder of the copy."""
    if not source.is_working_dir or not is_within(entry, source.folder):
        return entry
    moved = os.path.normpath(os.path.join(app_folder, os.path.relpath(entry, source.folder)))
    if os.path.exists(moved):
        return moved
    return entry
