"""The lines of a `pip` list: their relative paths, the files they include, and their variables.

pip itself replaces `${NAME}` in a requirement, so no file that is written here holds the value.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from miniserve.exceptions import MiniserveError

_OPTION_WITH_PATH = re.compile(
    r"(?P<option>-[rcef]|--(?:requirement|constraint|editable|find-links))[ =]+(?P<path>.+)"
)
# These two follow pip's rules, by which only an upper-case name is a variable.
_PLACEHOLDER = re.compile(r"\$\{(?P<name>[A-Z0-9_]+)\}")
_COMMENT = re.compile(r"(^|\s)#.*", re.MULTILINE)


class Requirements:
    """What pip is to install, given the application's folder and the variables that pip gets.

    Raises MiniserveError if a line uses a variable that is not set, and OSError if a file that is
    included cannot be read.
    """

    def __init__(self, lines: Sequence[str], app_folder: str, variables: Mapping[str, str]) -> None:
        self.lines = [_make_path_absolute(line.strip(), app_folder) for line in lines]
        self.used_variables = _variables_in(self.lines, variables)
        expanded = [self._expand(_COMMENT.sub("", line)) for line in self.lines]
        self.included_texts = _included_texts(expanded)
        """The contents of the files that `-r` includes."""
        self.used_variables |= _variables_in(self.included_texts, variables)

    def _expand(self, line: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self.used_variables[match["name"]], line)


def _make_path_absolute(line: str, app_folder: str) -> str:
    """Resolve a relative path in a line of requirements against the application's folder."""
    match = _OPTION_WITH_PATH.fullmatch(line)
    if match:
        path = os.path.join(app_folder, match["path"])
        if os.path.exists(path):
            return f"{match['option']} {shlex.quote(os.path.normpath(path))}"
    is_local_package = line.endswith((".whl", ".tar.gz")) and ":" not in line
    if line.startswith(".") or (is_local_package and not _PLACEHOLDER.match(line)):
        return os.path.normpath(os.path.join(app_folder, line))
    return line


def _included_texts(lines: Iterable[str]) -> list[str]:
    paths = [shlex.split(line)[1] for line in lines if line.startswith(("-r /", "-r '/"))]
    return [Path(path).read_text(errors="replace") for path in paths]


def _variables_in(texts: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    """The values of the placeholders in these texts. pip would leave one that is unset as it is."""
    names = _PLACEHOLDER.findall(_COMMENT.sub("", "\n".join(texts)))
    for name in names:
        if not variables.get(name):
            raise MiniserveError(
                f"runtime_env: pip uses ${{{name}}}, but {name} has no value on the node or in "
                "env_vars. Set it in one of them."
            )
    return {name: variables[name] for name in names}
