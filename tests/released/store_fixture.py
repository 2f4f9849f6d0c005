"""Writes serve-run-store.sql: the released code's store after it ran programs/script.py.

    python -m tests.released.store_fixture

Pickles hold the paths of their code, so everything runs in /srv/example, which must not exist yet.
The file records a release: write it again only to add an application.
"""

import contextlib
import re
import shutil
import sqlite3
import sys
import sysconfig
from pathlib import Path

from tests.controller.test_store import kill_everything
from tests.released import release
from tests.support.harness import ROOT, Instance

FOLDER = Path("/srv/example")
FIXTURE = Path(__file__).with_name("serve-run-store.sql")
LOCAL_PATHS = (sys.prefix, sys.base_prefix, str(ROOT))


def write_store():
    release.extract(FOLDER / "release")
    (FOLDER / "packages").symlink_to(sysconfig.get_path("purelib"))
    (FOLDER / "python").symlink_to(sys.base_prefix)
    with Instance(FOLDER) as instance:
        instance.env |= release.environment(FOLDER / "release", FOLDER / "packages")
        for name in ("library.py", "script.py"):
            shutil.copy(release.PROGRAMS / name, instance.folder)
        instance.start("--resources", '{"CPU": 2, "memory": 1000000000}')
        assert release.runs_from(instance.status()["nodes"]["head"]["pid"], FOLDER / "release")
        env = {"PYTHONHOME": str(FOLDER / "python")}
        script = instance.spawn("script.py", program=[sys.executable], env=env)
        assert script.wait(120) == 0, script.output()
        kill_everything(instance)
    return instance.home / "state.db"


def dump(store):
    with contextlib.closing(sqlite3.connect(store)) as db:
        for (blob,) in db.execute("SELECT data FROM blobs"):
            for path in LOCAL_PATHS:
                assert path.encode() not in blob, blob[blob.index(path.encode()) :][:200]
        (number,) = db.execute("PRAGMA user_version").fetchone()
        text = "\n".join([*db.iterdump(), f"PRAGMA user_version = {number};\n"])
    for path in LOCAL_PATHS:
        text = text.replace(f'"{path}', f'"{FOLDER}/python')
    return re.sub(r'"socket":"[^"]*/', f'"socket":"{FOLDER}/sockets/', text)


def main():
    FOLDER.mkdir()
    try:
        FIXTURE.write_text(dump(write_store()))
    finally:
        shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
