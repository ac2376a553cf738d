"""Fuzzes the parsers, guided by coverage: python -m tests.fuzz [TARGET...] [--seconds S]

Each runs in a sandbox, since a finding may be a write outside its folder. An input that fails lands in build/fuzz.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import rollbox
from tests.fuzz.targets import TARGETS
from tests.support import tools

CHECKOUT = tools.SOURCE.parent
_INSIDE = """
import atheris, sys
with atheris.instrument_imports(include=["rollbox", "tarfile"]):
    from tests.fuzz.targets import TARGETS
atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]][0])
atheris.Fuzz()
"""


def fuzz(host, name, seconds):
    packages = next(tools.python_env("fuzz", "atheris==3.0.0").parent.glob("lib/*/site-packages"))
    mounts = [f"{packages}:/mnt/atheris", f"{CHECKOUT}/src:/mnt/src", f"{CHECKOUT}/tests:/mnt/top/tests"]
    with host.sandbox(
        memory="3GiB", mounts=mounts, env={"PYTHONPATH": "/mnt/atheris:/mnt/src:/mnt/top"}
    ) as box:
        box.mkdir("found")
        for number, seed in enumerate(TARGETS[name][1]):
            box.write(f"corpus/{number}", seed)
        flags = [f"-max_total_time={seconds}", "-timeout=20", "-max_len=8192", "-artifact_prefix=found/"]
        result = box.exec(["python3", "-c", _INSIDE, name, *flags, "corpus"])
        lines = (result.stderr + result.stdout).decode(errors="replace").splitlines()
        print(f"{name}:", *lines[-40 if result.exit_code else -2 :], sep="\n  ", flush=True)
        if result.exit_code:
            box.download("found", Path(CHECKOUT, "build/fuzz", name))
        return result.exit_code == 0


def fuzz_agent(seconds):
    """The agent's end is C that forks, so it gets damaged frames under the sanitizers, with no guide."""
    test = "tests/guest/test_sanitized.py::test_malformed_frames_cost_a_connection_and_nothing_more"
    command = [
        "env",
        f"ROLLBOX_TEST_FUZZ_SECONDS={seconds}",
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "--timeout=0",
        test,
    ]
    return subprocess.run(command, cwd=CHECKOUT).returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)} and agent; all by default")
    parser.add_argument("--seconds", type=int, default=120, help="for each")
    args = parser.parse_args()
    with rollbox.connect() as host:
        passed = [
            fuzz_agent(args.seconds) if name == "agent" else fuzz(host, name, args.seconds)
            for name in args.targets or [*TARGETS, "agent"]
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
