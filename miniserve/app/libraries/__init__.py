"""Which installed libraries an application imports as it starts, and under what conditions.

A *step* is one import that loads library code (`LibraryImport` in `wire/messages.py`). A *plan* is
the first steps of an application, in order. A template takes the steps of a plan once, and its
forks find those libraries loaded (see `warm/`).

That changes nothing for the application only if it takes the same steps itself, in the same order,
and has done nothing before a step that the library's import could have noticed. So:

    prediction.py   reads a first plan from the text of the code, before any of it has run
    tracking.py     follows the real imports. It records the plan, and in a fork it checks each step
    conditions.py   notices what the application's code has changed between two steps
"""
