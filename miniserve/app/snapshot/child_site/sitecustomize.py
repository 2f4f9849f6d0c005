"""Gives a Python process that a replica starts the replica's version of the user's code.

A replica puts this folder on PYTHONPATH, so every Python imports this file as it starts. One of
another environment is left as it is. It may be far older, so this file uses no recent syntax.
"""

import importlib
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_PARENT = os.path.abspath(os.path.join(_FOLDER, "../../../.."))


def _import_hidden_sitecustomize():  # type: () -> None
    """Import the environment's own sitecustomize, which this file has hidden."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


def _inherit_imports():  # type: () -> None
    if os.environ.get("MINISERVE_IMPORTS_PREFIX") != sys.prefix:
        return
    sys.path.insert(0, _PACKAGE_PARENT)
    try:
        importlib.import_module("miniserve")
    finally:
        sys.path.remove(_PACKAGE_PARENT)
    importlib.import_module("miniserve.app.snapshot.children").inherit()


try:
    _import_hidden_sitecustomize()
finally:
    _inherit_imports()
