"""Processes begin at entry points that are strings, which no linter follows."""

import subprocess
from pathlib import Path

import pytest

import miniserve
from miniserve.instance import entry_points

ENTRY_POINTS = {
    name: value
    for name, value in vars(entry_points).items()
    if name.isupper() and isinstance(value, str) and name != "PACKAGE_PARENT"
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_entry_point_resolves_to_a_function_of_its_own_module(name):
    function = entry_points.resolve(ENTRY_POINTS[name])
    assert f"{function.__module__}:{function.__name__}" == ENTRY_POINTS[name]


def test_the_fork_server_preloads_every_kind_of_child():
    children = ["BUILDER", "CONTROLLER", "PROXY", "REPLICA"]
    assert set(entry_points.PRELOADED) == {ENTRY_POINTS[name] for name in children}


def test_the_package_parent_holds_this_package():
    assert Path(entry_points.PACKAGE_PARENT, "miniserve") == Path(miniserve.__file__).parent


def test_a_command_finds_the_package_in_a_python_that_has_not_installed_it(tmp_path):
    python, *arguments = entry_points.python_command("miniserve.instance.home:is_claimed")
    without_site_packages = [python, "-S", "-E", *arguments, str(tmp_path)]
    subprocess.run(without_site_packages, cwd=tmp_path, check=True, timeout=30)
