"""What a provider says about one of its nodes."""

from typing import NamedTuple


class ListedNode(NamedTuple):
    type: str
    obstacle: str = ""
    """Why the node has not started, if something is in its way."""
    is_outdated: bool = False
    """True if a node of its type would now be launched differently."""
