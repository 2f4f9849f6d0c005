"""Suggestions for a misspelled name."""

import difflib
from collections.abc import Iterable


def name_hint(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely spelling, or else all the names."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1, cutoff=0.6):
        return f"Did you mean {close[0]!r}?"
    return f"There are: {', '.join(names)}." if names else "There are none."
