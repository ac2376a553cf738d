"""The running interpreter's packages, as a virtual environment over the test host's own Python.

Debian's interpreter is built with profile-guided optimisation, which counts under emulation, and
is readable by every user, which this machine's may not be.
"""

import importlib.metadata
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.testhost import staging
from tests.testhost.cache import cached
from tests.testhost.errors import HostFault
from tests.testhost.programs import call
from tests.testhost.runner import CHECKOUT, VENV
from tests.testhost.system_disk import PYTHON
from tests.testhost.toolkit import Toolkit

_VERSION = "{}.{}".format(*PYTHON)
# Large and of no use to a test, or else this checkout's install, which is made anew.
_LEFT_OUT = ["ziglang*", "mypy", "mypy-*", "mypyc", "ruff*", "pip", "pip-*", "rollbox", "*rollbox*.pth"]
_LEFT_OUT += ["boto*", "uv", "uv-*"]


def venv_disk(toolkit: Toolkit) -> Path:
    if sys.version_info[:2] != PYTHON:
        raise HostFault(
            f"it runs Python {_VERSION} on this environment's packages: make .venv with that version"
        )
    packages = Path(sysconfig.get_path("purelib"))

    def make(folder: Path) -> None:
        stage = folder / "stage"
        site = stage / f"lib/python{_VERSION}/site-packages"
        _copy_packages(packages, site)
        _rewrite_plugins(site)
        (site / "rollbox.pth").write_text(f"{CHECKOUT}/src\n")
        (stage / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
        _write_programs(site, stage / "bin")
        staging.pack(toolkit, stage, folder / "disk.img", mounted_at=VENV, uid=0)
        shutil.rmtree(stage)

    recipe = [VENV, _VERSION, Path(__file__).read_text(), Path(staging.__file__).read_text()]
    recipe += sorted(
        f"{package.name} {package.version} {package.read_text('entry_points.txt')}"
        for package in importlib.metadata.distributions(path=[str(packages)])
    )
    return cached("venv", "\n".join(recipe), make) / "disk.img"


def _copy_packages(packages: Path, site: Path) -> None:
    def left_out(folder: str, names: list[str]) -> set[str]:
        patterns = _LEFT_OUT if Path(folder) == packages else []
        return shutil.ignore_patterns("__pycache__", *patterns)(folder, names)

    shutil.copytree(packages, site, ignore=left_out)


def _rewrite_plugins(site: Path) -> None:
    """pytest compiles every module of a plugin's package its own way, all of Hypothesis included."""
    pytest = [sys.executable, "-S", "-m", "pytest", "--collect-only"]
    env = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "", "PYTEST_ADDOPTS": ""}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_imports.py").write_text("import hypothesis.stateful\ndef test_imports(): ...\n")
        call(pytest, cwd=Path(folder), env=env)


def _write_programs(site: Path, programs: Path) -> None:
    programs.mkdir()
    for name in ["python", "python3", f"python{_VERSION}"]:
        (programs / name).symlink_to(f"/usr/bin/python{_VERSION}")
    for package in importlib.metadata.distributions(path=[str(site)]):
        for entry in package.entry_points.select(group="console_scripts"):
            # human-eval names a module and no function.
            if entry.attr:
                script = programs / entry.name
                script.write_text(
                    f"#!{VENV}/bin/python\nimport sys\nimport {entry.module}\n"
                    f"if __name__ == '__main__':\n    sys.exit({entry.module}.{entry.attr}())\n"
                )
                script.chmod(0o755)
