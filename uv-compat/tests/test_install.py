"""The three ways to install, from the last commit, each running the demo outside the checkout."""

import os
import sys
import zipfile

import pytest

from support import ROOT, assert_demo_runs, output

pytestmark = pytest.mark.install

THROUGH_THE_MODULE = (
    "import json, sys, pier_bridge\n"
    "assert pier_bridge.binary().startswith(sys.prefix)\n"
    "for line in pier_bridge.run(sys.stdin, sys.argv[1:]): print(json.dumps(line))"
)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    output("git", "clone", "--quiet", ROOT, clone)
    return clone


@pytest.fixture(autouse=True)
def outside_the_checkout(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The three builds share their dependencies.
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / "target/install"))
    # Optimizing would take minutes for each, and the locked image's build already does that.
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_LTO", "off")


def pip_install_and_run_demo(requirement, venv):
    output(sys.executable, "-m", "venv", venv)
    output(venv / "bin/pip", "install", "--no-cache-dir", requirement)
    assert_demo_runs(venv / "bin/pier-bridge")
    assert_demo_runs(venv / "bin/python", "-c", THROUGH_THE_MODULE)


def test_cargo_install(clone, tmp_path):
    output("cargo", "install", "--locked", "--git", clone.as_uri(), "pier-bridge", "--root", tmp_path)
    assert os.listdir(tmp_path / "bin") == ["pier-bridge"]
    assert_demo_runs(tmp_path / "bin/pier-bridge")


def test_the_wheel(clone, tmp_path):
    output("uv", "build", "--wheel", "--out-dir", tmp_path / "dist", clone / "uv-compat")
    [wheel] = (tmp_path / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert [name.rpartition("/")[2] for name in names if "/scripts/" in name] == ["pier-bridge"]
    assert "pier_bridge/py.typed" in names
    pip_install_and_run_demo(wheel, tmp_path / "venv")


def test_pip_install_from_git(clone, tmp_path):
    pip_install_and_run_demo(f"git+{clone.as_uri()}#subdirectory=uv-compat", tmp_path / "venv")
