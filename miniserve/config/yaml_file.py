"""Reads and writes config files. Every problem in a file's content begins with `file:line:`.

Reading goes from bytes to text here, to nodes in `yaml_tree.py`, to values in `yaml_values.py`, and
to options in `Options.parse`. The nodes are kept to find the line of a wrong option.
"""

import io
import json
import re
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from miniserve.config.base import Options
from miniserve.config.yaml_tree import STR_TAG, Document, YamlError, compose, line_of
from miniserve.config.yaml_values import plain_value, to_value
from miniserve.exceptions import ConfigError

MAX_BYTES = 512 * 1024

# Text that is written without quotes, unless it would be read as another type.
_SIMPLE_TEXT = re.compile(r"[A-Za-z_/][\w./:-]*")
_NO_LINE_WRAPPING = 2**30

OptionsT = TypeVar("OptionsT", bound=Options)


def read_options(path: Path, group: type[OptionsT]) -> OptionsT:
    """Read a YAML or JSON file as a group of options, or raise a ConfigError."""
    document = _read_document(path)
    values = to_value(document.root)
    if isinstance(values, dict):
        # As in Compose files, these keys are a place to keep anchors.
        values = {key: value for key, value in values.items() if not key.startswith("x-")}
    problems = [(error.line, ConfigError(str(error))) for error in document.repeated_keys]
    try:
        options = group.parse(values)
    except ConfigError as error:
        problems += _find_lines(error, document.root)
    if problems:
        raise _error_with_lines(path, problems)
    return options


def locate(path: Path, error: ConfigError) -> ConfigError:
    """Add the file and the lines to an error that was found after the file had been read."""
    try:
        document = _read_document(path)
    except ConfigError:
        # The file has changed since it was read.
        return type(error)(f"{path}: {error}", error.path)
    return _error_with_lines(path, _find_lines(error, document.root))


def _read_document(path: Path) -> Document:
    text = _read_text(path)
    try:
        return compose(text)
    except YamlError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is over {MAX_BYTES // 1024} KiB. Move data out of it.")
    try:
        # YAML has the encodings that JSON has: UTF-8, UTF-16 and UTF-32.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise ConfigError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def _error_with_lines(path: Path, problems: list[tuple[int, ConfigError]]) -> ConfigError:
    """One error that lists the problems in the order of their lines."""
    located = [
        type(problem)(f"{path}:{line}: {problem}", problem.path)
        for line, problem in sorted(problems, key=itemgetter(0))
    ]
    return ConfigError.combine(located)


def _find_lines(error: ConfigError, root: Node) -> list[tuple[int, ConfigError]]:
    return [(_find_line(root, problem.path), problem) for problem in error.problems]


def _find_line(root: Node, keys: Sequence[str | int]) -> int:
    """The line of the last of `keys` that is in the tree. An index stands for its item's line."""
    node = root
    line = line_of(root)
    for wanted in keys:
        if isinstance(node, MappingNode):
            entries = {key.value: (key, value) for key, value in node.value}
            if wanted not in entries:
                break
            key, node = entries[wanted]
            line = line_of(key)
        elif isinstance(node, SequenceNode) and wanted in range(len(node.value)):
            node = node.value[wanted]
            line = line_of(node)
        else:
            break
    return line


class _Representer(SafeRepresenter):
    """Writes no aliases, and quotes any text that `read_options` might read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        is_boolean_to_kubectl = text in ("y", "Y", "n", "N")
        if _SIMPLE_TEXT.fullmatch(text) and plain_value(text) == text and not is_boolean_to_kubectl:
            return self.represent_scalar(STR_TAG, text)
        return self.represent_scalar(STR_TAG, text, style='"')


_Representer.add_representer(str, _Representer.represent_text)


def dump(values: dict[str, Any]) -> str:
    """Write JSON values as YAML that reads back unchanged. Keys keep their order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = _NO_LINE_WRAPPING
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()
