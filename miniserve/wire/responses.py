"""Parts of HTTP responses that both the proxy and a replica write."""

from miniserve.wire.frames import Headers

TEXT: Headers = ((b"content-type", b"text/plain; charset=utf-8"),)
JSON: Headers = ((b"content-type", b"application/json"),)
CALLEE_UNAVAILABLE = "A deployment that this one calls is overloaded or unavailable."
"""The body of the 503 that a nested call's refusal becomes, whichever side writes it."""
