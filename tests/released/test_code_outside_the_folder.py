"""The release copies only an application's folder, and reads other code from the disk."""

from tests.app.imports import projects
from tests.released import release
from tests.support.harness import wait_until

SOURCE = """
    import outside

    @serve.deployment
    def answer():
        return outside.WORD

    app = answer.bind()
"""


def test_after_an_upgrade_only_an_edit_to_outside_code_restarts(instance, released, tmp_path):
    files = {"path/outside.py": "WORD = 'one'", "worktree/.git": "gitdir: /repository"}
    projects.write_files(tmp_path, files)
    instance.write("main.py", SOURCE)
    instance.write("../worktree/main.py", SOURCE)
    worktree = ["deploy", "main:app", "--working-dir", tmp_path / "worktree"]
    worktree += ["--name", "worktree", "--route-prefix", "/worktree"]
    old = release.environment(released, tmp_path / "path")
    new = release.environment(tmp_path / "path")
    instance.start(env=old)
    assert "earlier release" in instance.cli("deploy", "main:app", env=new).stderr
    assert "nothing changed" in instance.cli("deploy", "main:app", env=old).stdout
    instance.cli(*worktree, env=old)
    instance.cli("shutdown", "-y", env=old)
    assert instance.launcher.wait(30) == 0

    instance.start()
    wait_until(lambda: instance.app()["status"] == "RUNNING")
    assert "nothing changed" in instance.cli("deploy", "main:app", env=new).stdout
    assert "nothing changed" in instance.cli(*worktree, env=new).stdout
    (tmp_path / "worktree/data.txt").write_text("added")
    assert "will restart answer (code" in instance.cli(*worktree, env=new).stdout
    projects.edit_all(tmp_path / "path", "one", "two")
    assert "will restart answer (code" in instance.cli("deploy", "main:app", env=new).stdout
    assert instance.get().text == "two"
