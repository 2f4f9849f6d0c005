"""Text from users and their clients, on its way to a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Control characters spelled out, so that none can move the cursor or change a colour."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
