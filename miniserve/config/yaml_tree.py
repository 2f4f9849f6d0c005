"""A YAML file as a tree that knows its lines.

It is built from the parser's events, so that limits hold before an alias is expanded, no tag runs
code, and every value is one that JSON can carry. No message quotes a value: it may be a secret.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from miniserve.config.yaml_values import plain_value
from miniserve.exceptions import ConfigError

MAX_BYTES = 512 * 1024
MAX_DEPTH = 50
MAX_EXPANDED = 4_000_000
"""Characters with every alias written out, counting ten more for each value."""

_TAGS = {
    None,
    *(f"tag:yaml.org,2002:{t}" for t in ["str", "int", "float", "bool", "null", "map", "seq"]),
}


class Node(NamedTuple):
    line: int
    value: "str | list[Node] | dict[str, Node]"
    quoted: bool = False
    size: int = 10
    depth: int = 0

    def children(self) -> "dict[Any, Node]":
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    def plain(self, keys: tuple[str, ...] = ()) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain((*keys[-2:], key)) for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        # A variable is text as it was written: 1.10 is not 1.1.
        is_variable = keys[-3:-1] == ("runtime_env", "env_vars")
        return self.value if self.quoted or is_variable else plain_value(self.value)

    def may_be_secret(self) -> bool:
        children = self.children()
        return "env_vars" in children or any(map(Node.may_be_secret, children.values()))


def read_tree(path: Path) -> Node:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is over {MAX_BYTES // 1024} KiB. Move data out of it.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_wide else "utf-8")).lstrip(
            "\ufeff"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    return _Builder(path, text).document()


class _Builder:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        self.events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self.anchors: dict[str, Node] = {}
        self.line = 1

    def fault(self, message: str, line: int = 0) -> ConfigError:
        return ConfigError(f"{self.path}:{line or self.line}: {message}")

    def document(self) -> Node:
        found = None
        while not isinstance(event := self.take(), events.StreamEndEvent):
            if isinstance(event, events.NodeEvent) and (node := self.node(event, ())).value != "":
                if found:
                    raise self.fault(
                        "a second document begins. Merge it into the first.", node.line
                    )
                found = node
        if found is None:
            raise self.fault("the file is empty.", 1)
        return found

    def take(self) -> Any:
        try:
            event = next(self.events)
        except ReaderError as error:
            line = self.text.count("\n", 0, error.position) + 1
            raise self.fault(
                "there is a control character. Save the file as UTF-8.", line
            ) from None
        except MarkedYAMLError as error:
            mark, begun = error.problem_mark, error.context_mark
            if self.text[mark.index : mark.index + 1] == "\t":
                raise self.fault("YAML allows no tab here. Use spaces.", mark.line + 1) from None
            # What the parser found is a piece of the file, so it is cut off.
            cause = re.sub(r",? but .*", "", error.problem)
            cause = (
                cause if cause.startswith(("expected", "could")) else re.sub(" ['\"].*", "", cause)
            )
            cause = cause.replace("found character", "a value cannot begin with this character")
            within = f" {error.context} from line {begun.line + 1}" if begun else ""
            text = f"this is not valid YAML: {cause}{within}. Check indentation and quotes."
            raise self.fault(text, mark.line + 1) from None
        except (AssertionError, OverflowError, ValueError):
            # The parser's own way to fail on a bad %YAML version or \U escape.
            raise self.fault("what follows is not valid YAML. Check its escapes.") from None
        self.line = event.start_mark.line + 1
        return event

    def node(self, event: Any, keys: tuple[str, ...]) -> Node:
        line = self.line
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.fault(
                    "no finished &anchor above has this name. Quote text that begins with '*'."
                )
            return self.anchors[event.anchor]._replace(line=line)
        if event.tag not in _TAGS:
            raise self.fault("tags are not supported. Quote text that begins with '!'.")
        if len(keys) > MAX_DEPTH:
            raise self.fault(f"values nest more than {MAX_DEPTH} deep.")
        if isinstance(event, events.ScalarEvent):
            quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
            node = Node(line, event.value, quoted, 10 + len(event.value))
        else:
            node = self.collection(isinstance(event, events.MappingStartEvent), keys)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def collection(self, is_mapping: bool, keys: tuple[str, ...]) -> Node:
        line, size, depth = self.line, 10, 1
        items: list[Node] = []
        while not isinstance(event := self.take(), events.CollectionEndEvent):
            key = items[-1].value if is_mapping and len(items) % 2 else ""
            items.append(item := self.node(event, (*keys, key if isinstance(key, str) else "")))
            size, depth = size + item.size, max(depth, item.depth + 1)
            if size > MAX_EXPANDED:
                raise self.fault(f"aliases expand to over {MAX_EXPANDED:,} characters.")
            if depth > MAX_DEPTH:
                raise self.fault(f"values nest more than {MAX_DEPTH} deep.")
        return Node(line, self.mapping(items, keys) if is_mapping else items, False, size, depth)

    def mapping(self, items: list[Node], keys: tuple[str, ...]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, node in zip(items[::2], items[1::2], strict=True):
            if not isinstance(name := key.value, str):
                raise self.fault("a key should be text. Quote a value that has braces.", key.line)
            if keys[-1:] == ("env_vars",) and re.search(r"[=:]", name) and node.value == "":
                raise self.fault("write a variable as `NAME: value`.", key.line)
            if name == "<<" and not key.quoted:
                for source in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(source.value, dict):
                        raise self.fault("'<<' merges a mapping, or a list of them.", key.line)
                    merged = source.value | merged
            elif name in own:
                text = f"{name[:80]!r} is already set on line {own[name].line}. Remove one of them."
                raise self.fault(text, key.line)
            else:
                own[name] = node._replace(line=key.line)
        return merged | own
