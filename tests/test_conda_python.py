"""conda builds Python against an old C library, so its `os` lacks calls that the machine has."""

import json
import subprocess

import pytest

from tests.support import tools

PROBLEM = {"task_id": 1, "input_output": {"inputs": ["2\n"], "outputs": ["4\n"]}}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_runs_and_grades(tmp_path):
    def rollbox(*arguments):
        command = [tools.conda_python_env("conda") / "python", "-m", "rollbox", *arguments]
        return subprocess.check_output(command, env=tools.with_source(), cwd=tmp_path, text=True)

    assert rollbox("run", "--disk", "16MiB", "--", "python3", "-V").startswith("Python 3.12")
    (tmp_path / "problems").write_text(json.dumps(PROBLEM))
    (tmp_path / "samples").write_text(json.dumps({"task_id": 1, "completion": "print(2 * int(input()))"}))
    summary = rollbox(
        "grade", "samples", "--problems", "problems", "--timeout", "30", "--out", "out", "--json"
    )
    assert json.loads(summary)["passed"] == 1
