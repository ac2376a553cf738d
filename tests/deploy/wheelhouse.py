"""rollbox as a machine installs it: a wheel, and a folder of all that pip would fetch for it."""

import functools
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.testhost.cache import cached

ROOT = Path(__file__).parents[2]


@functools.cache
def dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["aws"], *extras["runners"], "iniconfig"]

    def make(folder):
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "-w", folder, *wanted], check=True)

    return cached("wheelhouse", f"{sys.version_info[:2]} {wanted}", make)


def build_wheel(folder):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return next(Path(folder).glob("*.whl"))
