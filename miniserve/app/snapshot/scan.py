"""Finds the user's own code that an application imports, without running any of it.

The scan reads the import statements of each file, also those inside functions, and looks the names
up as Python would. A package is taken whole, and its files are scanned in turn.
"""

import contextlib
import os
import pkgutil
import sys
import zipimport
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder

from miniserve.app import archive
from miniserve.app.snapshot import own_code
from miniserve.app.snapshot.extras import ExtraCode
from miniserve.app.snapshot.importer import MODULE_SUFFIXES
from miniserve.app.snapshot.statements import read_statements
from miniserve.app.snapshot.tree import is_within
from miniserve.exceptions import ConfigError


class ImportScan:
    """Collects the own code that a snapshot lacks."""

    def __init__(
        self, search_path: Sequence[str], is_copied: Callable[[str], bool], working_dir: str | None
    ) -> None:
        """`search_path` is what a replica searches before any library, as this scan does."""
        self.extra = ExtraCode()
        self.warnings: set[str] = set()
        self._search_path = list(search_path)
        self._library_path = [one for one in _environment_path() if one not in search_path]
        self._is_copied = is_copied
        self._working_dir = working_dir
        self._specs: dict[str, ModuleSpec | None] = {}
        self._listed_packages: set[str] = set()
        self._added_folders: set[str] = set()
        self._total_bytes = 0
        self._unread: list[str] = []
        # A package may have been made since this process last looked into its folder.
        PathFinder.invalidate_caches()

    def run(self, names: Iterable[str], sources: Iterable[str], files: Iterable[str] = ()) -> None:
        """Add the modules `names` and `files`, and all that they and `sources` import."""
        self._unread += sources
        for path in sorted(files):
            self._add_module_file(path)
        pending = set(names)
        while pending or self._unread:
            for path in self._unread:
                statements = read_statements(path)
                pending |= statements.names
                # A replica runs in a copy of the working_dir, which has nothing around it.
                if not self._is_in_working_dir(path):
                    self._added_folders.update(filter(os.path.isdir, statements.folders))
            self._unread = []
            for name in sorted(pending):
                self._find(name)
            pending = set()
            self._search_added_folders()

    def _search_added_folders(self) -> None:
        """Look for the modules that no other place has, in the folders that the code may add."""
        if not self._added_folders:
            return
        missing = self._missing_names()
        for folder in sorted(self._added_folders):
            for top_name in sorted(missing.keys() & _stems_in(folder)):
                if any(_has_module(folder, name) for name in missing[top_name]):
                    spec = _find_on_path(top_name, [folder])
                    if spec is not None:
                        self._add(spec)

    def _missing_names(self) -> dict[str, list[str]]:
        """What was not found, by its top-level name, unless that is a module or regular package."""
        missing: dict[str, list[str]] = {}
        for name, spec in self._specs.items():
            top_name, _, _ = name.partition(".")
            top = self._specs.get(top_name)
            if spec is None and (top is None or top.origin is None):
                missing.setdefault(top_name, []).append(name)
        return missing

    def _find(self, name: str) -> ModuleSpec | None:
        """Look a module up once, and add it if it is the user's own."""
        if name not in self._specs:
            self._specs[name] = self._look_up(name)
        return self._specs[name]

    def _look_up(self, name: str) -> ModuleSpec | None:
        parent_name, _, short_name = name.rpartition(".")
        if not short_name or name in ("miniserve", "__main__") or name in sys.builtin_module_names:
            return None
        if parent_name:
            return self._look_up_submodule(name, self._find(parent_name))
        spec = _find_on_path(name, self._search_path)
        if spec is not None and spec.origin is not None:
            self._add(spec)
            return spec
        # Other parts of a namespace package, or a module that wins over it, may be installed.
        installed = _loaded_spec(name) or _ask_finders(name, self._library_path)
        if spec is not None and (installed is None or installed.origin is None):
            self._add(spec)
        if installed is None:
            return spec
        if self._add(installed):
            self._name(name, installed)
        if spec is None or installed.origin is not None:
            return installed
        return _namespace(name, _locations(spec) + _locations(installed))

    def _look_up_submodule(self, name: str, parent: ModuleSpec | None) -> ModuleSpec | None:
        if parent is None or not _locations(parent):
            return None
        if parent.origin is not None and not own_code.is_own_path(parent.origin):
            return None
        spec = _ask_finders(name, _locations(parent))
        if spec is None or not self._add(spec):
            return spec
        # An import hook may have found it outside the folders of its package.
        paths = _own_paths(spec)
        if not all(any(is_within(path, one) for one in _locations(parent)) for path in paths):
            self._name(name, spec)
        return spec

    def _add(self, spec: ModuleSpec) -> bool:
        """Add the files of a module. False if it is not the user's own, or is too large."""
        if isinstance(spec.loader, zipimport.zipimporter):
            if own_code.is_own_path(spec.loader.archive):
                self._add_module_file(spec.loader.archive)
            return False
        added = [self._add_module_file(path) for path in _own_paths(spec)]
        return bool(added) and all(added)

    def _add_module_file(self, path: str) -> bool:
        """Add a module's file, or the whole of a package. False if it is too large."""
        if self._is_in_working_dir(path):
            return True
        if any(is_within(path, package) for package in self._listed_packages):
            # The listing of a package leaves out hidden folders and untagged extensions.
            return os.path.isdir(path) or self._add_files({path: archive.File(path)}, path)
        if os.path.basename(path).startswith("__init__."):
            return self._add_package(os.path.dirname(path))
        if os.path.isdir(path):
            return self._add_package(path)
        return self._add_files({path: archive.File(path)}, path)

    def _add_package(self, folder: str) -> bool:
        try:
            files = archive.list_package(folder)
        except ConfigError:
            self._warn_of_size(folder)
            return False
        count_before = len(self.extra.files)
        if not self._add_files(files, folder):
            return False
        self._listed_packages.add(folder)
        if len(self.extra.files) > count_before:
            self.extra.packages.add(folder)
        return True

    def _add_files(self, files: Mapping[str, archive.File | archive.Link], subject: str) -> bool:
        new = [path for path in files if path not in self.extra.files and not self._is_copied(path)]
        size = sum(map(os.path.getsize, new))
        is_too_many = len(self.extra.files) + len(new) > archive.MAX_FILES
        if is_too_many or self._total_bytes + size > archive.MAX_SOURCE_BYTES:
            self._warn_of_size(subject)
            return False
        self._total_bytes += size
        self.extra.files.update({path: files[path] for path in new})
        self._unread += new
        return True

    def _warn_of_size(self, path: str) -> None:
        self.warnings.add(
            f"{path} is too large to copy, so replicas import it from their node's disk and a "
            "change to it makes no new version. Install it without -e, or make it smaller."
        )

    def _name(self, name: str, spec: ModuleSpec) -> None:
        """Record where a module is, because a node's `sys.path` may not lead to it."""
        self.extra.modules[name] = [self._portable(path) for path in _own_paths(spec)]

    def _portable(self, path: str) -> str:
        """A path inside a working_dir is relative, since replicas use the copy."""
        if self._is_in_working_dir(path):
            return os.path.relpath(path, self._working_dir)
        return path

    def _is_in_working_dir(self, path: str) -> bool:
        """False below a hidden folder, such as `.venv/src`, which a working_dir leaves out."""
        if self._working_dir is None or not is_within(path, self._working_dir):
            return False
        return f"{os.sep}." not in path.removeprefix(self._working_dir)


def _stems_in(folder: str) -> set[str]:
    try:
        return {name.removesuffix(".py") for name in os.listdir(folder)}
    except OSError:
        return set()


def _has_module(folder: str, name: str) -> bool:
    """False for a namespace package, since any folder would pass for one."""
    stem = os.path.join(folder, *name.split("."))
    return os.path.isfile(f"{stem}.py") or os.path.isfile(f"{stem}/__init__.py")


def _loaded_spec(name: str) -> ModuleSpec | None:
    """The spec of a module that this process has imported, which a script may do from anywhere."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if isinstance(spec, ModuleSpec) and spec.origin is not None:
        return spec
    return None


def _ask_finders(name: str, entries: list[str]) -> ModuleSpec | None:
    """Ask this Python's finders, among which are those of editable installs."""
    package_path = None
    if "." in name:
        package_path = entries
    for finder in sys.meta_path:
        # Asking this one imports setuptools, and may warn.
        if type(finder).__module__ == "_distutils_hack":
            continue
        with contextlib.suppress(Exception):  # A finder may need the parent to be imported.
            if finder is PathFinder:
                spec = _find_on_path(name, entries)
            else:
                spec = finder.find_spec(name, package_path)
            if spec is not None:
                return spec
    return None


def _find_on_path(name: str, entries: list[str]) -> ModuleSpec | None:
    """Like `PathFinder.find_spec`, which cannot find a namespace inside an unimported package."""
    portions: list[str] = []
    for entry in entries:
        finder = pkgutil.get_importer(entry)
        spec = finder and finder.find_spec(name)
        if not spec:
            continue
        if spec.loader is not None:
            return spec
        portions += _locations(spec)
    if not portions:
        return None
    return _namespace(name, portions)


def _environment_path() -> list[str]:
    """`sys.path` without the current folder or the script's, which Python has put first."""
    if sys.flags.safe_path:
        return sys.path
    return sys.path[1:]


def _namespace(name: str, locations: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, loader=None)
    spec.submodule_search_locations = list(dict.fromkeys(locations))
    return spec


def _locations(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())


def _own_paths(spec: ModuleSpec) -> list[str]:
    """A module's file or a namespace package's folders, if they are the user's own."""
    if spec.origin is None:
        paths = list(filter(os.path.isdir, _locations(spec)))
    elif not spec.origin.endswith(MODULE_SUFFIXES) or not os.path.isfile(spec.origin):
        return []
    elif _locations(spec) not in ([], [os.path.dirname(spec.origin)]):
        return []  # A build tool's import hook assembles this package, and a copy could not.
    else:
        paths = [spec.origin]
    return [os.path.abspath(path) for path in paths if own_code.is_own_path(path)]
