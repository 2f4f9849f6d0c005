"""Making text from users and their clients safe to print on a terminal."""

import re

# Control characters other than tab and newline, Unicode's line and paragraph separators, and the
# characters that change the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Replace control characters with escapes, so that none moves the cursor or sets a colour."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
