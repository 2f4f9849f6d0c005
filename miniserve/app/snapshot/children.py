"""Passes a process's snapshot on to the Python processes that it starts.

A forked child has it already. A new interpreter gets it through the environment, in which
PYTHONPATH leads to `child_site/sitecustomize.py`, and that calls `inherit`.
"""

import functools
import json
import os
import site
import sys
from collections.abc import Mapping
from typing import Any

from miniserve.app.snapshot import importer, main_script
from miniserve.app.snapshot.tree import Tree

_SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "child_site")
_VARIABLE = "MINISERVE_IMPORTS"
_PREFIX_VARIABLE = "MINISERVE_IMPORTS_PREFIX"
"""Only a Python with this `sys.prefix` inherits. One of another environment is left as it is."""


def pass_on(tree: Tree, sys_path: list[str], script_files: list[str] | None) -> None:
    """Make the Python processes that this one starts import as it does.

    `script_files` are the arguments of a `Script`, if the application came from one.
    """
    inheritance = {"tree": tree, "sys_path": sys_path, "script_files": script_files}
    variables = {_VARIABLE: json.dumps(inheritance), _PREFIX_VARIABLE: sys.prefix}
    os.environ.update(variables, PYTHONPATH=_python_path_for_child(os.environ))
    _add_to_subprocesses(variables)


def _python_path_for_child(environment: Mapping[str, str]) -> str:
    python_path = environment.get("PYTHONPATH")
    if not python_path:
        return _SITE_FOLDER
    entries = os.fsdecode(python_path).split(os.pathsep)
    return os.pathsep.join(dict.fromkeys([_SITE_FOLDER, *entries]))


def _add_to_subprocesses(variables: dict[str, str]) -> None:
    """Keep the variables in a subprocess of this Python that is given an `env` of its own."""
    import subprocess  # Not at the top, since every child imports this module.

    popen_class: Any = subprocess.Popen
    initialize = popen_class.__init__

    @functools.wraps(initialize)
    def initialize_with_variables(popen: Any, args: Any, *rest: Any, **options: Any) -> None:
        is_this_python = isinstance(args, list | tuple) and list(args[:1]) == [sys.executable]
        if is_this_python and not rest:
            environment = options.get("env")
            if environment is None:
                environment = os.environ  # The application may have replaced PYTHONPATH there.
            python_path = _python_path_for_child(environment)
            options["env"] = {**environment, **variables, "PYTHONPATH": python_path}
        initialize(popen, args, *rest, **options)

    popen_class.__init__ = initialize_with_variables


def inherit() -> None:
    """In a child that is starting, take over what `pass_on` left in the environment."""
    inheritance = json.loads(os.environ[_VARIABLE])
    tree = Tree(*inheritance["tree"])
    if tree.root:
        importer.install(tree)
        main_script.redirect(tree)

    # The child's own PYTHONPATH and the standard library stay first.
    site_folders = {*site.getsitepackages(), site.getusersitepackages()}
    positions = [index for index, entry in enumerate(sys.path) if entry in site_folders]
    position = min(positions, default=len(sys.path))
    sys.path[position:position] = inheritance["sys_path"]
    sys.path[:] = dict.fromkeys(sys.path)  # Keeps the first of each.
    imports_from_cwd = sys.argv[0] in ("-c", "-m") and not sys.flags.safe_path
    if imports_from_cwd and not os.path.isdir(tree.original_cwd):
        sys.path.insert(0, tree.original_cwd)

    # multiprocessing starts its children with -c. Any other child has a `__main__` of its own.
    if inheritance["script_files"] and sys.argv[0] == "-c":
        from miniserve.app.script_loading import Script

        Script(*inheritance["script_files"]).expose()
