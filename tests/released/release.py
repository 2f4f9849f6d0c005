"""The released package, taken from the repository's history, and ways to run it."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

import psutil

from tests.support.harness import ROOT

COMMIT = "c38cb05"
PROGRAMS = Path(__file__).parent / "programs"


def extract(folder):
    """Write the released package to `folder/miniserve`."""
    command = ["git", "archive", "--format=zip", COMMIT, "miniserve"]
    archived = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    with zipfile.ZipFile(io.BytesIO(archived.stdout)) as archive:
        archive.extractall(folder)


def environment(*folders):
    """The variables that make a process import from these folders before any installed package."""
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def runs_from(pid, folder):
    """Whether a process of a node was started by the package in `folder`.

    A node's command lines name the parent folder of the package that built them.
    """
    return repr(str(folder)) in " ".join(psutil.Process(pid).cmdline())
