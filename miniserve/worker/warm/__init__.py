"""Warm starts on one node: which template a new process is forked from, and how long that stays.

    starts.py      the start of one replica or builder, and each way in which it falls back
    plans.py       the library imports that each application and deployment is known to make
    building.py    finding the template for a start, or building it
    templates.py   forking from a template, reporting it, and dropping it

The templates' own side is the package `warm/`. Whatever goes wrong with a template, a start falls
back to a shorter one, and at last to a fresh process.
"""
