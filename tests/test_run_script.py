"""`./run`, in a folder of its own and with stand-ins for Python and pip, so that nothing is installed."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

# As in a real environment, `python` is a link to the interpreter, and `pip` names the `python` beside it.
PYTHON = """#!/bin/sh
case "$1" in
--version) echo "Python 3.{minor}.0" ;;
-c) case "$2" in *pip*) [ -d "$(dirname "$0")/../lib/3.{minor}" ] || exit 1 ;; esac
    exec "{real}" -S -c "import sys; sys.version_info = (3, {minor}, 0); ${{2#import pip; }}" ;;
-m) mkdir -p "$3/bin" "$3/lib/3.{minor}" && ln -s "$0" "$3/bin/python" && [ -z "$NO_ENSUREPIP" ] || exit 1
    printf '#!/bin/sh\\n# %s\\n. "$PIP"\\n' "$3/bin/python" >"$3/bin/pip" && chmod +x "$3/bin/pip" ;;
esac
"""
PIP = """echo "pip $*"
case "$*" in *"${INTERRUPT_AT:-nothing}"*) kill -TERM $PPID; exit 1 ;; *"${FAIL_AT:-nothing}"*) exit 1 ;; esac
"""


@pytest.fixture
def clone(tmp_path):
    (folder := tmp_path / "a clone").mkdir()
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def run(clone, tmp_path):
    """Gives the exit status and the error output. The command must have run if, and only if, the status is 0."""
    python, pip = tmp_path / "python3", tmp_path / "pip.sh"
    pip.write_text(PIP)

    def run(minor=11, folder=clone, **settings):
        python.write_text(PYTHON.format(minor=minor, real=sys.executable))
        python.chmod(0o755)
        environment = os.environ | {"PYTHON": str(python), "PIP": str(pip)} | settings
        done = subprocess.run([folder / "run", "echo", "ran"], env=environment, capture_output=True, text=True)
        assert done.stdout == ("" if done.returncode else "ran\n")
        return done.returncode, done.stderr

    return run


def test_it_installs_once_and_again_when_the_requirements_change(run, clone):
    status, log = run()
    assert status == 0 and "pip install torch==" in log and "--quiet" not in log
    assert run() == (0, "")
    (clone / ".venv" / "mine").touch()
    (clone / "pyproject.toml").write_text("[project]\n")
    assert run(FAIL_AT="--editable")[0] == 1
    assert "--editable" in run()[1] and (clone / ".venv" / "mine").exists()


@pytest.mark.parametrize(("settings", "found"), [({"minor": 9}, "Python 3.9.0"), ({"PYTHON": "absent"}, "not usable")])
def test_an_unfit_python_is_refused_before_anything_is_made(run, clone, settings, found):
    status, log = run(**settings)
    assert status == 1 and "Python 3.11 or later" in log and found in log
    assert not (clone / ".venv").exists()


@pytest.mark.parametrize("failure", [{"NO_ENSUREPIP": "1"}, {"FAIL_AT": "--editable"}, {"INTERRUPT_AT": "torch=="}])
def test_a_failed_set_up_leaves_nothing(run, clone, failure):
    assert run(**failure)[0] != 0
    assert not (clone / ".venv").exists()


def test_an_environment_of_an_old_python_is_replaced(run, clone, tmp_path):
    (old := tmp_path / "python3.9").write_text(PYTHON.format(minor=9, real=sys.executable))
    old.chmod(0o755)
    subprocess.run([old, "-m", "venv", clone / ".venv"], check=True)
    assert run()[0] == 0
    assert [path.name for path in (clone / ".venv" / "lib").iterdir()] == ["3.11"]


def test_an_environment_is_made_again_after_an_upgrade_or_a_move(run, clone, tmp_path):
    run()
    assert "--editable" in run(minor=12)[1]
    assert "--editable" in run(minor=12, folder=clone.rename(tmp_path / "moved"))[1]


def test_another_torch_will_do(run):
    status, log = run(FAIL_AT="torch==")
    assert status == 0 and "another version" in log and "--editable" in log
