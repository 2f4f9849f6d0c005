"""Bringing applications to their specs.

An application (`application.py`) has deployments. A deployment (`deployment.py`) has a revision for
each of its versions, and a revision (`revision.py`) has replicas.

Read the two state machines first: `phases.py` for an application, and `lifecycle.py` for a replica.
A canary has a third, in `canary_stages.py`, and `canary.py` carries it out.
"""
