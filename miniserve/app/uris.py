"""URIs in `runtime_env`."""

import re


def is_uri(text: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", text) is not None


def without_credentials(text: str) -> str:
    """Hide a URI's login and its query, which may be a signature. Other text is left as it is."""
    if not is_uri(text):
        return text
    return re.sub(r"\?.*", "?***", re.sub(r"://[^/?#]*@", "://***@", text), flags=re.DOTALL)
