"""Projects on disk, and Pythons that have some of them installed in editable mode."""

import shutil
import site
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path


def write_files(root, files):
    """A text that starts with `->` is the target of a symlink. Bytes are written as they are."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif content.startswith("->"):
            path.symlink_to(content.removeprefix("->"))
        else:
            path.write_text(textwrap.dedent(content))


def edit_all(root, old, new):
    """Replace a word in every Python file below `root`."""
    for path in root.rglob("*.py"):
        if not path.is_symlink():
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def make_python(folder):
    """Make an environment that sees this one's packages. Returns its Python and site-packages."""
    venv.create(folder, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (site_packages / "inherited.pth").write_text("".join(lines))
    return str(folder / "bin" / "python"), site_packages


def install_with_finder(site_packages, mapping, namespaces):
    """Write the import hook that setuptools makes for `pip install -e` of an unusual layout."""
    from setuptools.command.editable_wheel import _finder_template

    mapping = {name: str(path) for name, path in mapping.items()}
    finder = _finder_template("__editable__.example", mapping, namespaces)
    (site_packages / "example_finder.py").write_text(finder)
    (site_packages / "example.pth").write_text("import example_finder; example_finder.install()\n")


def build_extension(path, word):
    """Compile a module whose WORD is `word`. False if this machine cannot."""
    include = Path(sysconfig.get_path("include"))
    if sys.platform != "linux" or not shutil.which("cc") or not (include / "Python.h").exists():
        return False
    name = path.name.partition(".")[0]
    source = f"""
        #include <Python.h>
        static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}", NULL, -1}};
        PyMODINIT_FUNC PyInit_{name}(void) {{
            PyObject *module = PyModule_Create(&definition);
            PyModule_AddStringConstant(module, "WORD", "{word}");
            return module;
        }}
    """
    path.unlink(missing_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-I{include}", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return True
