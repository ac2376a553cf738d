"""`pause` and `resume`."""

import time

import pytest

import rollbox
from tests.support.timing import eventually, scaled
from tests.support.workloads import FOREVER, output, printed, read_until


def test_nothing_runs_while_paused(box):
    with box.spawn("echo ready; head -c 3") as process:
        read_until(process, b"ready\n")
        box.pause()
        box.pause()
        assert box.paused
        process.write("now")
        time.sleep(0.3)
        assert process.running
        box.resume()
        box.resume()
        assert not box.paused
        assert process.wait().exit_code == 0


def test_a_timeout_never_counts_a_pause(box):
    timeout = scaled(0.7)
    with box.spawn("read line", timeout=timeout) as patient, box.spawn(FOREVER, timeout=timeout) as endless:
        box.pause()
        time.sleep(timeout + 0.1)
        box.resume()
        patient.write("\n")
        assert patient.wait().status == "exited"
        assert patient.wait().seconds < timeout
        assert endless.wait().status == "timeout"


def test_a_paused_sandbox_starts_nothing_and_can_be_measured_forked_and_closed(box):
    output(box, f"echo data > file; {FOREVER} &")
    box.pause()
    for use in (lambda: box.exec("true"), lambda: box.read("file")):
        with pytest.raises(rollbox.InvalidInput, match="paused"):
            use()
    assert box.usage().processes == 1
    with box.fork(1)[0] as child:
        assert (child.read("file"), child.paused, box.paused) == (b"data\n", False, True)
    box.close()
    with pytest.raises(rollbox.SandboxClosed):
        box.resume()


@pytest.mark.every_kernel
def test_a_process_can_be_killed_while_paused(box):
    before = time.monotonic()
    with box.spawn(FOREVER) as process:
        box.pause()
        unpaused = time.monotonic() - before
        time.sleep(0.2)
        process.kill()
        assert process.wait().status == "killed"
        assert process.wait().seconds < unpaused + 0.1


@pytest.mark.every_kernel
def test_a_lease_runs_on(host, box):
    output(box, f"{FOREVER} &")
    box.pause()
    box.renew(0.05)
    eventually(lambda: box.id not in [each.id for each in host.sandboxes()])


@pytest.mark.parametrize("preload", [None, []], ids=["cold", "warm"])
def test_what_was_stopped_before_stays_stopped(host, preload):
    with host.sandbox(preload=preload) as box:
        start = "import os, time\nif pid := os.fork(): print(pid)\nelse: time.sleep(3000)"
        stopped, free = printed(box, start), printed(box, start)
        output(box, f"kill -STOP {stopped}")
        eventually(lambda: output(box, f"cut -d' ' -f3 /proc/{stopped}/stat") == "T")
        box.pause()
        box.resume()
        eventually(lambda: output(box, f"cut -d' ' -f3 /proc/{stopped}/stat /proc/{free}/stat") == "T\nS")


def test_a_shell_does_not_see_its_job_stop(box):
    with box.spawn(
        ["bash", "--norc", "-ic", "sh -c 'echo ready; read line; exit 7'; echo code $?"], pty=True
    ) as shell:
        read_until(shell, b"ready")
        box.pause()
        box.resume()
        shell.write("\n")
        assert b"code 7" in shell.wait().stdout
