"""Reads from the text of a Python file what it may import, and from which further folders.

It uses regular expressions, because parsing a large package would take a minute. The results are
guesses that err towards too many: a name need not be a module, and a folder need not exist.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

# A pattern that begins with a fixed word is searched for many times faster than any other.
_IMPORT = re.compile(r"import\b[ \t]*(\([^)]*\)|[\w., \t*]+)")
# A statement may also begin a string, for `python -c`.
_BEFORE_IMPORT = re.compile(r"""(?:^|[:;"'])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?$""")
_ALIAS = re.compile(r"\bas\s+\w+")
_DOTTED_NAME = re.compile(r"[^\W\d][\w.]*")
# In a file that imports by name, any string that looks like a name may be a module's.
_IMPORT_BY_NAME = ("import_module", "__import__", "run_module", "resolve_name", '"-m"', "'-m'")
_QUOTED_NAME = re.compile(r"""(?<=["'])([^\W\d][\w.]*)(?=["':])""")
_PATH_CHANGE = re.compile(r"sys\.path\.(?:insert|append)\(\s*(?:\d,\s*)?(.*)")
_STRING = re.compile(r"""["']([^"'\x00]*)["']""")
# An added folder is mostly given relative to `__file__`, or to a folder not far above it.
_FOLDERS_ABOVE = 4


class Statements(NamedTuple):
    names: set[str]
    """The absolute names that the file imports."""
    folders: set[str]
    """The folders that it adds to `sys.path`."""


def read_statements(path: str) -> Statements:
    """The result is empty for a file that is not Python source, or that cannot be read."""
    if not path.endswith(".py"):
        return Statements(set(), set())
    try:
        text = Path(path).read_text("utf-8-sig", errors="replace").replace("\\\n", " ")
    except OSError:
        return Statements(set(), set())
    return Statements(_imported_names(text), _added_folders(text, path))


def _imported_names(text: str) -> set[str]:
    names: set[str] = set()
    for statement in _IMPORT.finditer(text):
        line_start = text.rfind("\n", 0, statement.start()) + 1
        before = _BEFORE_IMPORT.search(text[line_start : statement.start()])
        if before is None:
            continue
        package = before[1]
        listed = _DOTTED_NAME.findall(_ALIAS.sub("", statement[1]))
        if package is None:
            names.update(listed)
        elif not package.startswith("."):
            names.add(package)
            names.update(f"{package}.{name}" for name in listed)
    if any(word in text for word in _IMPORT_BY_NAME):
        names.update(_QUOTED_NAME.findall(text))
    return names


def _added_folders(text: str, path: str) -> set[str]:
    """For `sys.path.append(ROOT / "lib")`, this is `lib` in each of the folders above the file."""
    folders = set()
    for argument in _PATH_CHANGE.findall(text):
        parts = _STRING.findall(argument)
        for start in Path(path).parents[:_FOLDERS_ABOVE]:
            folders.add(os.path.normpath(os.path.join(start, *parts)))
    return folders
