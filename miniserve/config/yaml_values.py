"""What YAML's scalars mean."""

import re
from typing import Any

# With yes, no, on and off, since that is how Ray Serve reads the same file.
_WORDS = dict.fromkeys(("", "~", "null")) | {
    word: word in ("true", "yes", "on") for word in ("true", "yes", "on", "false", "no", "off")
}


def plain_value(text: str) -> Any:
    """What an unquoted scalar means. A date stays text."""
    if text.lower() in _WORDS and text in (text.lower(), text.upper(), text.title()):
        return _WORDS[text.lower()]
    digits = re.sub(r"(?<=[0-9])_(?=[0-9])", "", text)
    if re.fullmatch(r"[-+]?([0-9]{1,1000}|0x[0-9a-fA-F]{1,800}|0o[0-7]{1,800})", digits):
        return int(digits, 10 if digits.lstrip("-+").isdigit() else 0)
    if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", digits):
        return float(digits)
    if re.fullmatch(r"[-+]?\.(inf|nan)", text.lower()):
        return float(text.replace(".", ""))
    return text
