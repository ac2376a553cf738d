"""Bad input gets one line that names it, and the sandbox goes on."""

import pytest

import rollbox
from tests.support.workloads import FOREVER, output

NAN = float("nan")
OPTIONS = {
    "memory": ["lots", "1KiB", -1, 1.5, True, "1e9", 0, "99999999999999999999TiB"],
    "cpus": [0, -1, "2", NAN, float("inf"), True],
    "disk": ["1MiB", "big", "100000TiB"],
    "env": [["A=1"], {"A": 1}, {"A=B": "1"}, {"": "1"}, {"A": "\0"}, {"A": "x" * 200_000}, {1: "a"}],
    "workdir": ["relative", "", 3, "/" + "x" * 5000, "/" + "x" * 300, "/proc/nothing"],
    "user": [1.5, "a\0", b"root"],
    "mounts": ["/tmp:/m", ["/tmp"], ["/tmp:relative"], ["/tmp:/"], ["/tmp:/proc/x"], ["/tmp:/m:rw"], [3]],
    "preload": ["numpy", ["not a module"], [3], [""]],
    "reserve": ["yes", 2, "shared", []],
    "sudo": ["no"],
    "ttl": [0, -1, "5", NAN, 1e12],
    "labels": [["a"], {"a": 1}, {str(number): "" for number in range(65)}],
    "image": ["", None, 3, "Not An Image", "sha256:" + "0" * 64],
    "isolation": [None, 3],
}
CALLS = {
    "exec": [
        {"command": []},
        {"command": None},
        {"command": b"true"},
        {"command": ["echo", 3]},
        {"command": "a\0b"},
        {"command": "\ud800"},
        {"command": "x" * 200_000},
        {"command": ["x" * 100_000] * 14},
        *({"command": "true", "timeout": bad} for bad in (0, -1, "5", NAN)),
        *({"command": "true", "max_output": bad} for bad in (0, -1, "1TiB", None)),
        {"command": "true", "stdin": 3},
        {"command": "true", "cwd": ""},
        {"command": "true", "env": {"A": None}},
    ],
    "run_python": [{"source": None}, {"source": "#" * (17 << 20)}],
    "spawn": [{"command": "true", "pty": bad} for bad in ("yes", (1,), (0, 80), (24, 1 << 16))],
    "write": [
        {"path": "", "data": ""},
        {"path": "a", "data": None},
        {"path": "a", "data": "", "mode": "755"},
    ],
    "read": [{"path": None}, {"path": "a\0"}, {"path": "a", "max_size": "big"}],
    "connect_port": [{"port": bad} for bad in (0, 65536, "80")],
    "fork": [{"count": bad} for bad in (0, -1, "2", 1.0, 100_000)],
    "renew": [{"ttl": 0}],
    "checkpoint": [{"name": ""}, {"name": 3}],
}


def assert_refused(call, **arguments):
    try:
        call(**arguments)
    except rollbox.InvalidInput as error:
        assert 10 < len(str(error)) < 500 and "\n" not in str(error)
    else:
        pytest.fail(f"accepted: {arguments!r:.200}")


@pytest.mark.parametrize("name", OPTIONS)
def test_a_bad_option(host, name):
    for value in OPTIONS[name]:
        assert_refused(host.sandbox, **{name: value})


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_argument(box, name):
    for arguments in CALLS[name]:
        assert_refused(getattr(box, name), **arguments)
    assert output(box, "echo alive") == "alive"


def test_asking_for_no_device_and_no_docker_needs_neither(host):
    with host.sandbox(gpus=0, gpu_memory=None, nested=False) as box:
        assert box.devices == ()


def test_a_command_that_the_kernel_finds_too_large_is_a_result(host):
    env = {f"V{index}": "x" * 100_000 for index in range(5)}
    with host.sandbox(env=env) as box:
        more = {f"W{index}": "x" * 100_000 for index in range(5)}
        assert box.exec(["true", *["y" * 131_000] * 8], env=more).status == "exited"


def test_too_many_jobs_at_once_are_refused_and_the_others_go_on(box):
    processes = [box.spawn(FOREVER.split()) for _ in range(256)]
    with pytest.raises(rollbox.Busy, match="256"):
        box.exec("true")
    processes.pop().close()
    assert output(box, "echo alive") == "alive"
    assert all(process.running for process in processes)
