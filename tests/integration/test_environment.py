"""scripts/environment, in a project that has nothing to install."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.servers import ROOT


def prepare(project):
    """Tells whether it installed."""
    env = os.environ | {"PYTHON": sys.executable, "PIP_NO_INDEX": "1"}
    command = [project / "scripts/environment", ".venv", "none"]
    done = subprocess.run(command, env=env, check=True, capture_output=True, text=True)
    subprocess.run([project / ".venv/bin/pip", "--version"], check=True, capture_output=True)
    return "Installing" in done.stderr


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "a/scripts")
    (tmp_path / "a/requirements").mkdir()
    (tmp_path / "a/requirements/none.txt").touch()
    (tmp_path / "a/pyproject.toml").touch()
    assert prepare(tmp_path / "a")
    return tmp_path / "a"


def test_an_environment_is_made_again_when_the_project_moves(project):
    assert not prepare(project)
    assert prepare(project.rename(project.with_name("a b")))


@pytest.mark.parametrize("gone", ["lib/python*", "bin/python*"])
def test_an_environment_is_made_again_when_its_python_is_replaced(project, gone):
    """Another version looks in another folder for packages, or the link to it leads nowhere."""
    for path in list((project / ".venv").glob(gone)):
        path.rename(path.with_name(f"old-{path.name}"))
    assert prepare(project)
