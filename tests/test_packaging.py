"""Every way to get the source builds the same package, although a zip of the repository loses its symbolic links."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.harness import ROOT

LAYERS = ("events", "projections", "services", "workers")


def build(source, hook):
    """Call the build backend as pip does, and return what it made."""
    script = f"import hatchling.build as backend; print(backend.{hook}('dist'))"
    return source / "dist" / subprocess.check_output([sys.executable, "-c", script], cwd=source, text=True).strip()


@pytest.fixture(params=["checkout", "zip", "sdist"])
def source(request, tmp_path):
    tree = tmp_path / "tree"
    for folder in ("cohortq", *LAYERS):
        shutil.copytree(ROOT / folder, tree / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in "pyproject.toml", "hatch_build.py", "README.md", "LICENSE":
        shutil.copy(ROOT / file, tree)
    if request.param == "zip":
        for layer in LAYERS:
            (tree / "cohortq" / layer).unlink()
            (tree / "cohortq" / layer).write_text(f"../{layer}")
    if request.param == "sdist":
        subprocess.run(["tar", "-xf", build(tree, "build_sdist"), "-C", tmp_path], check=True)
        [tree] = tmp_path.glob("cohortq-*")
    return tree


def files_in(folder):
    found = (os.path.join(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return sorted(os.path.relpath(file, folder.parent) for file in found if "__pycache__" not in file)


def test_the_wheel_and_the_editable_install_have_the_whole_package_and_no_other(source):
    def installed_by(hook):
        with zipfile.ZipFile(build(source, hook)) as wheel:
            return {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}

    assert sorted(installed_by("build_wheel")) == files_in(ROOT / "cohortq")
    assert list(installed_by("build_editable").values()) == [os.fsencode(source)]
    assert files_in(source / "cohortq") == files_in(ROOT / "cohortq")
