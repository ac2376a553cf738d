"""Running commands: to their end, in the background, and on a terminal."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollbox
from tests.support.timing import eventually
from tests.support.workloads import FOREVER, output, read_until, running


def test_a_list_runs_as_it_is_and_a_string_in_a_shell(box):
    words = ["", "a b", "$HOME", "é\n", os.fsdecode(b"\xff")]
    assert box.exec(["printf", "%s|", *words]).stdout == os.fsencode("|".join(words) + "|")
    result = box.exec("echo $HOME; echo $((6 * 7)) >&2")
    assert (result.stdout, result.stderr) == (b"/root\n", b"42\n")


def test_what_cannot_be_run_ends_as_in_a_shell(box):
    box.write("plain", "echo hello")
    assert box.exec(["no-such-program"]).exit_code == 127
    assert b"no-such-program: command not found" in box.exec(["no-such-program"]).stderr
    assert box.exec(["./plain"]).exit_code == 126
    assert box.exec(["true"], cwd="/nowhere").exit_code == 126
    box.write("plain", "echo hello", mode=0o755)
    assert output(box, ["./plain"]) == "hello"


def test_variables_come_from_the_sandbox_then_the_command(host):
    with host.sandbox(env={"A": "box", "B": "box"}) as box:
        assert output(box, "echo $A $B $C", env={"B": "one=\n", "C": "é"}) == "box one= é"
        assert output(box, "echo $A $B $C") == "box box"
        assert output(box, "echo $HOME", env={"HOME": "/tmp"}) == "/tmp"


def test_the_working_directory_is_made_and_paths_start_there(host, box):
    assert (box.workdir, output(box, "pwd")) == ("/workspace", "/workspace")
    with host.sandbox(workdir="/srv/deep/app") as other:
        other.write("sub/a", "a")
        assert output(other, "pwd; cat a", cwd="sub") == "/srv/deep/app/sub\na"


def test_input_ends(box):
    assert output(box, "wc -c") == "0"
    assert output(box, "wc -c", stdin="") == "0"
    assert output(box, "wc -c", stdin="é") == "2"
    for size in ((1 << 20) - 1, 1 << 20, (1 << 20) + 1):
        assert output(box, "wc -c", stdin=bytes(size)) == str(size)


def test_a_command_as_large_as_the_limits_allow_runs(box):
    env = {f"V{index}": "x" * 100_000 for index in range(5)}
    assert len(box.exec(["printf", "%s", *["y" * 131_071] * 7], env=env).stdout) == 7 * 131_071


def test_a_command_starts_with_default_signals_and_three_descriptors(box, gaps):
    if "gvisor-kernel" in gaps:
        listed = box.exec(["env", "--list-signal-handling", "true"])
        assert (listed.exit_code, listed.stderr) == (0, b"")
    else:
        assert (
            output(box, ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).split()[1::2] == ["0" * 16] * 2
        )
    assert output(box, "ls /proc/$$/fd; umask").split() == ["0", "1", "2", "0022"]
    assert output(box, "echo out > /dev/stdout; cat /dev/stdin", stdin="in") == "out\nin"


def test_commands_run_side_by_side_and_keep_their_own_output(box):
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda number: output(box, "cat", stdin=str(number) * 9000), range(32))
        assert list(answers) == [str(number) * 9000 for number in range(32)]


def test_a_process_can_be_talked_to(box):
    with box.spawn("echo $$ >&2; cat; exit 7") as process:
        assert process.read() == ("stderr", f"{process.pid}\n".encode())
        process.write("ping")
        assert process.read() == ("stdout", b"ping")
        assert process.running
        process.write(b"unread")
        process.close_stdin()
        result = process.wait()
        assert (result.exit_code, result.stdout, process.running) == (7, b"unread", False)
        assert process.read() is None
        process.write("too late")
        process.signal()


def test_a_signal_reaches_the_process_group(box):
    with box.spawn(f"trap 'echo caught' USR1; {FOREVER} & wait; wait; exit 5") as process:
        eventually(lambda: running(box, "sleep"))
        process.signal(signal.SIGUSR1)
        result = process.wait()
    assert (result.exit_code, result.stdout) == (5, b"caught\n")
    with box.spawn(FOREVER.split()) as process:
        process.signal()
        assert process.wait().exit_code == 128 + signal.SIGTERM


def test_unread_output_holds_up_its_process_alone(box):
    with box.spawn("yes") as process:
        assert process.read()[1].startswith(b"y\n")
        assert output(box, "echo free") == "free"
    assert not process.running


def test_a_terminal_has_a_size_that_can_change(box):
    with box.spawn("tty; stty size; read line; stty size; echo $TERM $line >&2", pty=(30, 100)) as process:
        assert read_until(process, b"30 100\r\n").startswith(b"/dev/pts/")
        process.resize(50, 132)
        process.write("typed\n")
        result = process.wait()
    assert (result.stdout, result.stderr) == (b"typed\r\n50 132\r\nxterm typed\r\n", b"")


def test_a_terminal_turns_keys_into_signals(box, linux_only):
    with box.spawn(FOREVER.split(), pty=True) as process:
        eventually(lambda: running(box, "sleep"))
        process.write("\x03")
        assert process.wait().exit_code == 128 + signal.SIGINT
    with box.spawn(["cat"], pty=True) as process:
        process.close_stdin()
        assert process.wait().exit_code == 0


def test_a_terminal_loses_none_of_the_last_output(box):
    result = box.spawn("seq 20000", pty=True).wait()
    assert result.stdout == b"".join(b"%d\r\n" % number for number in range(1, 20001))


def test_sandboxes_are_found_by_id_and_by_label(host):
    with host.sandbox(labels={"run": "a", "step": "1"}) as first, host.sandbox(labels={"run": "a"}) as second:
        first.write("mark", "first")
        assert host.attach(first.id).read("mark") == b"first"
        assert {box.id for box in host.sandboxes(labels={"run": "a"})} == {first.id, second.id}
        assert [box.labels for box in host.sandboxes(labels={"step": "1"})] == [{"run": "a", "step": "1"}]
    assert host.sandboxes(labels={"run": "a"}) == []
    with pytest.raises(rollbox.SandboxClosed):
        host.attach("no-such-id")
