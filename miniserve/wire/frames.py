"""The frames between a router and a replica. Each is a tuple: (kind, call id, *fields).

They are plain tuples because every request pays for them. New fields go at the end.
"""

# A router begins a call. The fields start with: request id, model id, route prefix.
HTTP = 0  # root path, method, target, version, headers, peer, body, whether more follows
WEBSOCKET = 1  # as HTTP
METHOD = 2  # name, whether it streams, pickled arguments, results of other calls to fill in
CANCEL = 3

# The replica ends a call, which frees its slot, with exactly one of these.
END = 4  # the whole result, or None if it was streamed
FAILED = 5  # for HTTP a status, for a method the pickled error
REFUSED = 6  # it had no slot and ran nothing; the router now waits for an OFFER

# Streams, in either direction.
HEAD = 7  # status, headers
DATA = 8  # payload, whether more follows
CREDIT = 9  # how many more bytes the receiver will take
CLOSE = 10  # a WebSocket's code and reason
WHOLE = 11  # status, headers, body: a whole response, from a handler that is still at work

# About the replica as a whole. The call id is 0.
WANT = 12  # a router lines up for another slot
OFFER = 13  # a slot is reserved for this router; whether it may also send freely again
DECLINE = 14  # a router returns that slot
MODELS = 15  # the multiplexed models that are loaded
BYE = 16  # the replica is exiting, and has begun none of the calls that it has not ended

Headers = tuple[tuple[bytes, bytes], ...]

WINDOW_BYTES = 2**21
"""How far the sender of a stream may run ahead of its reader."""
CHUNK_BYTES = 2**18
DATA_OVERHEAD_BYTES = 128
"""Charged for each DATA frame, so that the window also bounds a flood of tiny ones."""
