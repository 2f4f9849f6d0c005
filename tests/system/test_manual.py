"""The README and the tutorial, followed to the letter, except that the ports are free ones."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.harness import FREE_PORTS, ROOT, wait_until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAVED_FILE = r"Save this as `(?P<name>[^`]+)`:\n\n```python\n(?P<code>.*?)```"
SESSION = r"```console\n(?P<session>.*?)```"


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_work_and_print_what_the_page_shows(instance, page):
    instance.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    outputs_checked = 0
    try:
        for block in re.finditer(f"{SAVED_FILE}|{SESSION}", (ROOT / page).read_text(), re.S):
            if block["name"]:
                (instance.folder / block["name"]).write_text(block["code"])
                continue
            for step in f"\n{block['session']}".split("\n$ ")[1:]:
                command, _, shown = step.strip().partition("\n")
                printed = follow(instance, command)
                assert printed.strip().endswith(shown), command
                outputs_checked += bool(shown)
    finally:
        instance.cli("shutdown", "-y", code=None)
    assert outputs_checked


def follow(instance, command):
    if command.endswith("&"):
        instance.run(*command.split()[2:-1])
        return ""
    starts = command.startswith("miniserve start")
    command = " ".join([command, *FREE_PORTS]) if starts else command
    command = command.replace(":8000", f":{instance.port}")
    how = {"cwd": instance.folder, "env": instance.env, "timeout": 90}
    ended = subprocess.run(command, shell=True, capture_output=True, text=True, **how)
    assert ended.returncode == 0, f"{command}\n{ended.stdout}{ended.stderr}"
    if starts:
        instance.port = instance.status()["http_options"]["port"]
    return ended.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_every_file_that_a_page_for_contributors_names_exists(page):
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / page).read_text())
    assert names
    for name in names:
        assert (ROOT / "miniserve" / name).exists() or (ROOT / name).exists(), name


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.timeout(300)
def test_the_demo_scales_up_updates_and_scales_down(instance):
    demo = instance.spawn(ROOT / "examples/demo.py", program=[sys.executable])
    wait_until(lambda: demo.poll() is not None, 240)
    assert demo.returncode == 0, demo.output()
    story = r"0 → 1: .*Hello, world.* → [3-8]: .*Bonjour, world.*Errors +none.* → 0: "
    assert re.search(story, demo.output(), re.S)
