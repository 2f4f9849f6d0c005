"""Templates: processes that do the slow part of a start once, and are forked for each replica.

There are two kinds. Each is a child of the fork server, or a fork of another template.

    libraries.py   has taken the steps of a plan (see `app/libraries/`), and run no user code. It
                   outlives versions. Builders, replicas and other templates are forked from it.
    model.py       has imported one version of an application, and run one deployment's constructor.

A fork copies memory and descriptors, but no thread. `hazards.py` finds what a fork would break or
wrongly share, after `remedies.py` has undone what well-known libraries leave behind. A template
with a hazard refuses to serve, and its replicas start without it. `randomness.py` gives each fork
random numbers of its own, and `forks.py` is the loop that forks.

Only a template imports this package. The worker's side is `worker/warm/`.
"""
