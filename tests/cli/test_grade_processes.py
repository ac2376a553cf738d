"""`rollbox grade` over several processes, as on a large host."""

import os
import signal
import subprocess

import pytest

from tests.cli.test_grade import COMMAND, FILES, RIGHT, WRONG, column, complaints, run, sample, write
from tests.support.footprint import descendants
from tests.support.timing import eventually, scaled

pytestmark = pytest.mark.slow

SLEEPER = sample("import os; os.execv('/bin/sleep', ['sleep', '6001'])")


@pytest.fixture(autouse=True)
def _two_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLBOX_ENGINES", "2")


def running(command, word):
    return [task for task in descendants(command.pid) if word in task.command]


def test_order_holds_and_the_samples_of_a_process_that_dies_are_graded_again():
    slow = sample("import time; time.sleep(0.05); return len(string)")
    write(*[slow, WRONG, "{", RIGHT] * 10)
    with subprocess.Popen([*COMMAND, *FILES], stderr=subprocess.DEVNULL) as command:
        eventually(lambda: len(running(command, "rollbox-grade")) == 2)
        first = running(command, "rollbox-grade")[0]
        eventually(lambda: descendants(first.pid))
        first.signal()
    assert column("status") == ["passed", "failed", "error", "passed"] * 10


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_they_end_with_the_command(number):
    write(*[SLEEPER] * 2 * (os.cpu_count() + 2))
    with subprocess.Popen([*COMMAND, *FILES, "--timeout", "600"], stderr=subprocess.DEVNULL) as command:
        eventually(lambda: running(command, "sleep 6001"))
        tasks = descendants(command.pid)
        command.send_signal(number)
        assert command.wait(scaled(60)) == (130 if number == signal.SIGINT else -number)
    eventually(lambda: not any(task.alive for task in tasks))


def test_bad_input_that_only_a_process_finds_stops_the_run():
    write(RIGHT)
    done = run(*FILES, "--preload", "no_such_module")
    assert done.returncode == 2
    (line,) = complaints(done)
    assert "cannot preload no_such_module" in line
