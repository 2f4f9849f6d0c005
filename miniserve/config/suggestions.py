"""Suggestions for a name that does not exist: an option, an application, a deployment.

`closest_name` returns the suggestion itself. The other functions word it for an error message.
"""

import difflib
from collections.abc import Collection, Iterable

# The least similarity, from 0 to 1, at which a name is suggested. This is difflib's default.
_MIN_SIMILARITY = 0.6


def closest_name(
    name: str, known: Iterable[str], min_similarity: float = _MIN_SIMILARITY
) -> str | None:
    """The known name that `name` is most likely a misspelling of, or None if none is similar."""
    matches = difflib.get_close_matches(name, known, n=1, cutoff=min_similarity)
    if not matches:
        return None
    return matches[0]


def name_hint(name: str, known: Collection[str]) -> str:
    """A sentence that suggests the closest name or, if none is close, lists the known names."""
    suggestion = closest_name(name, known)
    if suggestion is None:
        return _list_names(known)
    return f"Did you mean {suggestion!r}?"


def name_hint_with_list(name: str, known: Collection[str]) -> str:
    """Like `name_hint`, but the known names are listed after a suggestion too."""
    suggestion = closest_name(name, known)
    if suggestion is None:
        return _list_names(known)
    return f"Did you mean {suggestion!r}? {_list_names(known)}"


def _list_names(names: Collection[str]) -> str:
    if not names:
        return "There are none."
    return f"There are: {', '.join(sorted(names))}."
