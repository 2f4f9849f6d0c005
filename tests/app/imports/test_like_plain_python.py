"""One program gives the same results under plain Python and in a replica.

The replica runs it after every file has been edited, and again after the project has been removed,
as on another node. The instance's Python has none of the editable installs or PYTHONPATH.
"""

import json
import re
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.app.imports import projects
from tests.support.harness import Instance

PROGRAM = Path(__file__).with_name("cases.txt").read_text()
CASES = re.findall(r"^def case_(\w+)", PROGRAM, re.MULTILINE)
NEED_THE_FOLDER = {"data_files", "generated_module"}

WORD = "WORD = 'deployed'\n"
FILES = {
    "service/cases.py": PROGRAM,
    "service/main.py": """
        import cases
        import miniserve as serve

        @serve.deployment
        def run_all():
            return cases.run_all()

        app = run_all.bind()
    """,
    "service/work.py": """
        def import_lazily(number):
            import from_sibling, src_layout.lazy
            module = __import__(f"lazy_{number}")
            return [module.WORD, from_sibling.WORDS, src_layout.lazy.WORD]

        def in_grandchild():
            import subprocess, sys
            return subprocess.check_output([sys.executable, "-m", "package"], text=True)

        def fail():
            raise ValueError('deployed')
    """,
    **{f"service/lazy_{number}.py": WORD + "#" * 20_000 for number in range(8)},
    "service/plain.py": WORD,
    "service/package/__init__.py": WORD,
    "service/package/__main__.py": "from . import WORD; print(WORD, 'deployed')",
    "service/package/data.txt": "data",
    "service/package/inner/__init__.py": WORD,
    "service/package/inner/leaf.py": """
        from .. import WORD as OUTER
        from . import WORD
        WORDS = OUTER, WORD
    """,
    "service/package/loop": "->..",
    "service/spread/here.py": WORD,
    "service/relative/from_relative.py": WORD,
    "service/.vendor/vendored.py": WORD,
    "service/with_bom.py": b"\xef\xbb\xbfWORD = 'deployed \xc3\xa9'\n",
    "service/with_crlf.py": b"WORD = 'deployed'\r\n\x0c\r\nOTHER = 1",
    "service/with_latin1.py": b"# coding: latin-1\nWORD = 'deployed \xe9'\n",
    "service/alias.py": "->../elsewhere/far.py",
    "service/linked": "->../elsewhere",
    "service/models/v2/net.py": WORD,
    "service/models/latest": "->v2",
    "service/early/link": "->../late",
    "service/late/thing.py": WORD,
    "service/plugins/__init__.py": "",
    "service/plugins/first.py": WORD,
    "service/plugins/nested/__init__.py": WORD,
    "service/plugins/nested/second.py": WORD,
    "service/plugins/no_package/third.py": WORD,
    "service/tools/beside_tool.py": WORD,
    "service/tools/tool.py": """
        import json, multiprocessing, sys
        import beside_tool

        def word():
            return 'deployed'

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                words = [word(), beside_tool.WORD, pool.apply(word)]
            print(json.dumps([words, sys.argv, sys.path[0], __file__, __spec__]))
    """,
    "elsewhere/far.py": WORD,
    "sibling/from_sibling.py": """
        import pathlib, sys
        sys.path.append(str(pathlib.Path(__file__).resolve().parents[1] / "second_sibling"))
        import from_second_sibling
        WORDS = ['deployed', from_second_sibling.WORD]
    """,
    "sibling/spread/there.py": WORD,
    "second_sibling/from_second_sibling.py": WORD,
    "late_sibling/from_late_sibling.py": WORD,
    "computed_folder/from_computed_folder.py": WORD,
    "path/only_in_a_pickle.py": WORD,
    "common/__init__.py": "",
    "common/text.py": WORD,
    "scripts/by-path.py": WORD,
    "path/on_path.py": WORD,
    "path/computed_name.py": WORD,
    "path/named_plugin.py": WORD,
    "library/src/src_layout/__init__.py": "",
    "library/src/src_layout/lazy.py": WORD,
    "library/odd/__init__.py": "",
    "library/odd/part.py": WORD,
    "library/tools/__init__.py": WORD,
    "library/strict/__init__.py": WORD,
    "library/build/strict/__init__.py": "->../../strict/__init__.py",
}


def write_binary_files(root, word):
    """Returns whether there is an extension module."""
    with zipfile.ZipFile(root / "service/bundle.zip", "w") as bundle:
        bundle.writestr("zipped/__init__.py", "")
        bundle.writestr("zipped/inner.py", f"WORD = {word!r}")
    name = "native" + sysconfig.get_config_var("EXT_SUFFIX")
    return projects.build_extension(root / "service/package" / name, word)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("like_plain_python")
    root = folder / "project"
    projects.write_files(root, FILES)
    has_extension = write_binary_files(root, "deployed")
    python, site_packages = projects.make_python(folder / "environment")
    (site_packages / "paths.pth").write_text(f"{root}/library/src\n{root}/library/build\n")
    mapping = {"renamed": root / "library/odd", "company.tools": root / "library/tools"}
    projects.install_with_finder(site_packages, mapping, namespaces={"company": []})
    projects.write_files(folder, {"customized/sitecustomize.py": "MARK = 'customized'"})

    with Instance(folder) as instance:
        instance.start(env={"PYTHONPATH": str(folder / "customized")})

        def run(*arguments):
            env = instance.env | {"PYTHONPATH": f"{root}/path:{folder}/customized"}
            command = [python, *arguments]
            return subprocess.check_output(command, cwd=root / "service", env=env, timeout=100)

        def in_new_replica():
            instance.cli("restart", "default")
            return instance.get().json()

        found = {"has_extension": has_extension}
        found["plain"] = json.loads(
            run("-c", "import cases, json; print(json.dumps(cases.run_all()))")
        )
        run("-P", "-m", "miniserve", "deploy", "main:app")
        projects.edit_all(root, "deployed", "modified")
        write_binary_files(root, "modified")
        projects.write_files(root, {"service/added_later.py": "", "service/plugins/later.py": ""})
        found["edited"] = in_new_replica()
        shutil.rmtree(root)
        found["removed"] = in_new_replica()
    return found


@pytest.mark.timeout(300)
@pytest.mark.parametrize("case", CASES)
def test_a_replica_and_its_children_give_the_results_of_plain_python(results, case):
    if case == "extension_module" and not results["has_extension"]:
        pytest.skip("needs a C compiler and Python's headers")
    expected = results["plain"][case]
    assert "value" in expected, expected["error"]
    assert results["edited"][case] == expected
    if case not in NEED_THE_FOLDER:
        assert results["removed"][case] == expected
