"""Composes YAML text into a tree of ruamel's nodes, which know their lines.

ruamel parses and composes. This module adds the rules of a config file:

- The size and the depth are limited as they would be with every alias written out. In the tree an
  alias shares the nodes of its anchor, so a file is refused before anything is expanded.
- There is one document, and no tag beyond the types of JSON.
- A key is text, and appears once in its mapping. Merge keys (`<<`) are resolved.
- No message quotes a value, because it may be a secret.
"""

import copy
import re
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, NodeEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

MAX_DEPTH = 50
MAX_EXPANDED = 4_000_000
"""The most characters in a file with every alias written out."""
# Each node counts as this many more characters, so that empty values reach the limit too.
_NODE_SIZE = 10

STR_TAG = "tag:yaml.org,2002:str"
_JSON_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")
}
# YAML's tag for a plain scalar whose type is not resolved yet. `yaml_values.py` resolves it.
_UNRESOLVED_TAG = "?"

_TOO_DEEP = f"values nest more than {MAX_DEPTH} deep."


class YamlError(Exception):
    """The text is not valid YAML, or breaks a rule of config files, on `line`."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def line_of(item: Node | NodeEvent) -> int:
    """The line, counted from 1, on which a node or a parser's event begins."""
    return int(item.start_mark.line) + 1


def is_plain(node: Node) -> bool:
    """True for a scalar that is neither quoted nor tagged as a string."""
    return node.tag == _UNRESOLVED_TAG


class Document(NamedTuple):
    root: Node
    repeated_keys: list[YamlError]
    """These faults leave the rest readable, so they are reported together with its own."""


def compose(text: str) -> Document:
    """The one document in `text`. Empty documents around it are ignored."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _ConfigComposer
    composer = yaml.composer
    try:
        documents: list[Node] = [node for node in yaml.compose_all(text) if node.value != ""]
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise YamlError(line, "there is a control character. Save the file as UTF-8.") from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (AssertionError, OverflowError, ValueError):
        # ruamel raises these, without a position, for a bad %YAML version or \U escape.
        message = "what follows is not valid YAML. Check its escapes."
        raise YamlError(composer.last_line, message) from None

    if not documents:
        raise YamlError(1, "the file is empty.")
    return Document(documents[0], composer.repeated_keys)


def _syntax_error(error: MarkedYAMLError, text: str) -> YamlError:
    position = error.problem_mark
    line = position.line + 1
    if text.startswith("\t", position.index):
        return YamlError(line, "YAML allows no tab here. Use spaces.")
    cause = _without_excerpt(error.problem)
    if error.context_mark:
        cause += f" {error.context} from line {error.context_mark.line + 1}"
    return YamlError(line, f"this is not valid YAML: {cause}. Check indentation and quotes.")


def _without_excerpt(problem: str) -> str:
    """ruamel's description of a syntax error, without the piece of the file that it quotes."""
    problem = re.sub(r",? but .*", "", problem)
    # In "expected ':'" and "could not find expected ':'", the quotes hold syntax, not the file.
    if not problem.startswith(("expected", "could")):
        problem = re.sub(" ['\"].*", "", problem)
    return problem.replace("found character", "a value cannot begin with this character")


class _Extent(NamedTuple):
    """How large a node would be with every alias in it written out."""

    characters: int
    depth: int


class _ConfigComposer(Composer):
    """ruamel's composer, with the rules of a config file checked at each node."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.last_line = 1
        """The line of the latest node, for an error that has no position."""
        self.repeated_keys: list[YamlError] = []
        self._has_document = False
        self._depth = 0
        """How many collections enclose the next node."""
        self._extents: dict[Node, _Extent] = {}
        """Has an entry for each node that is finished."""

    def compose_node(self, parent: Node | None, index: Node | int | None) -> Node:
        """Compose the next node. For a value in a mapping, ruamel passes its key as `index`."""
        event = self.parser.peek_event()
        self.last_line = line_of(event)
        if parent is None:
            self._check_single_document(event)
        if isinstance(event, AliasEvent):
            return self._compose_alias(self.parser.get_event())
        if event.tag is not None and event.tag not in _JSON_TAGS:
            message = "tags are not supported. Quote text that begins with '!'."
            raise YamlError(line_of(event), message)
        # Checked on the way down as well as in `_measure`, because composing is recursive.
        if self._depth > MAX_DEPTH:
            raise YamlError(line_of(event), _TOO_DEEP)
        # YAML lets an anchor be defined again. ruamel would warn, and quote the line.
        self.anchors.pop(event.anchor, None)

        self._depth += 1
        node: Node = super().compose_node(parent, index)
        self._depth -= 1

        self._extents[node] = self._measure(node)
        if isinstance(node, ScalarNode):
            node.tag = _scalar_tag(event)
        elif isinstance(node, MappingNode):
            is_env_vars = isinstance(index, ScalarNode) and index.value == "env_vars"
            _check_keys(node, is_env_vars)
            self.repeated_keys += _find_repeated_keys(node)
            _resolve_merge_keys(node)
        return node

    def _check_single_document(self, root: NodeEvent) -> None:
        if isinstance(root, ScalarEvent) and root.value == "":
            return
        if self._has_document:
            raise YamlError(line_of(root), "a second document begins. Merge it into the first.")
        self._has_document = True

    def _compose_alias(self, event: AliasEvent) -> Node:
        """A shallow copy of the anchor's node, on the alias's line."""
        target: Node | None = self.anchors.get(event.anchor)
        # An anchor that is not finished would make a node contain itself.
        if target is None or target not in self._extents:
            message = "no finished &anchor above has this name. Quote text that begins with '*'."
            raise YamlError(line_of(event), message)
        alias = copy.copy(target)
        alias.start_mark = event.start_mark
        self._extents[alias] = self._extents[target]
        return alias

    def _measure(self, node: Node) -> _Extent:
        """Add up the extents of a node's children, and refuse the one that passes a limit."""
        if isinstance(node, ScalarNode):
            return _Extent(characters=_NODE_SIZE + len(node.value), depth=0)
        characters = _NODE_SIZE
        depth = 1
        for child in _children(node):
            extent = self._extents[child]
            characters += extent.characters
            depth = max(depth, extent.depth + 1)
            if characters > MAX_EXPANDED:
                message = f"aliases expand to over {MAX_EXPANDED:,} characters."
                raise YamlError(line_of(child), message)
            if depth > MAX_DEPTH:
                raise YamlError(line_of(child), _TOO_DEEP)
        return _Extent(characters, depth)


def _children(collection: Node) -> list[Node]:
    """The items of a sequence, or the keys and values of a mapping."""
    if isinstance(collection, SequenceNode):
        return list(collection.value)
    return [node for pair in collection.value for node in pair]


def _scalar_tag(event: ScalarEvent) -> str:
    """The tag to use in place of the one that ruamel resolved by the rules of YAML 1.2."""
    if event.tag == STR_TAG or (event.tag is None and event.style):
        return STR_TAG
    return _UNRESOLVED_TAG


def _is_merge_key(key: Node) -> bool:
    return key.value == "<<" and is_plain(key)


def _check_keys(mapping: MappingNode, is_env_vars: bool) -> None:
    """Refuse a key that is not text, or is a whole `NAME=value` under env_vars."""
    for key, value in mapping.value:
        line = line_of(key)
        if not isinstance(key, ScalarNode):
            raise YamlError(line, "a key should be text. Quote a value that has braces.")
        name = key.value
        # Such a key includes the variable's value, and later errors quote keys.
        if is_env_vars and ("=" in name or ":" in name) and value.value == "":
            raise YamlError(line, "write a variable as `NAME: value`.")


def _find_repeated_keys(mapping: MappingNode) -> list[YamlError]:
    errors = []
    first_lines: dict[str, int] = {}
    for key, _ in mapping.value:
        name = key.value
        if name in first_lines:
            message = f"{name[:80]!r} is already set on line {first_lines[name]}."
            errors.append(YamlError(line_of(key), f"{message} Remove one of them."))
        elif not _is_merge_key(key):
            first_lines[name] = line_of(key)
    return errors


def _resolve_merge_keys(mapping: MappingNode) -> None:
    """Replace each `<<` by the entries that it merges.

    The mapping's own entries win over merged ones, and an earlier source wins over a later one.
    """
    own: dict[str, tuple[Node, Node]] = {}
    merged: dict[str, tuple[Node, Node]] = {}
    for key, value in mapping.value:
        if not _is_merge_key(key):
            own[key.value] = (key, value)
            continue
        sources = value.value if isinstance(value, SequenceNode) else [value]
        for source in sources:
            if not isinstance(source, MappingNode):
                raise YamlError(line_of(key), "'<<' merges a mapping, or a list of them.")
            entries = {name.value: (name, child) for name, child in source.value}
            merged = entries | merged
    mapping.value = list((merged | own).values())
