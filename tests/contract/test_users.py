"""Users other than the sandbox's root, and `sudo=`."""

import errno

import pytest

import rollbox
from tests.support.timing import eventually
from tests.support.workloads import FOREVER, output, printed, running

WHO = "echo $(id -u):$(id -g) $HOME"


def test_the_default_user_is_root(box):
    assert output(box, WHO) == output(box, WHO, user=0) == "0:0 /root"


@pytest.mark.every_kernel
def test_a_user_is_a_name_or_a_number_with_or_without_a_group(box, users):
    assert output(box, WHO, user="user") == output(box, WHO, user=1000) == "1000:1000 /home/user"
    assert output(box, WHO, user="user:nogroup") == "1000:65534 /home/user"
    assert output(box, WHO, user="4242:7") == "4242:7 /"
    result = box.exec("true", user="stranger")
    assert (result.exit_code, b"stranger: No such user" in result.stderr) == (126, True)
    with pytest.raises(rollbox.FileError, match=r"No such user.*stranger"):
        box.write("a", "", user="stranger")


def test_a_user_that_the_workload_adds_can_be_used(box, users):
    output(box, "echo new:x:2000:2000::/tmp:/bin/sh >> /etc/passwd; echo extra:x:3000:user,new >> /etc/group")
    assert output(box, "id -G", user="new") == "2000 3000"


@pytest.mark.parametrize("preload", [None, []], ids=["cold", "warm"])
def test_the_sandboxes_user_runs_everything_unless_told(host, users, gaps, preload):
    with host.sandbox(user="user", preload=preload) as box:
        assert printed(box, "import os; print(os.getuid(), os.environ['HOME'])") == "1000 /home/user"
        stdout = "&1" if "gvisor-kernel" in gaps else "/dev/stdout"
        assert output(box, f"touch ~/a /tmp/a a; echo ok >{stdout}") == "ok"
        assert output(box, "grep CapEff /proc/self/status").endswith("0" * 16)
        box.write("mine", "x")
        assert box.stat("mine").uid == 1000
        box.write("/etc/secret", "x", mode=0o600, user="root")
        for refused in (lambda: box.read("/etc/secret"), lambda: box.write("/etc/new", "x")):
            with pytest.raises(rollbox.FileError) as refusal:
                refused()
            assert refusal.value.errno == errno.EACCES


def test_a_users_terminal_is_its_own(box, users):
    assert box.spawn("echo hello > $(tty)", pty=True, user="user").wait().stdout == b"hello\r\n"


def test_a_kill_reaches_every_users_processes(box, users):
    with box.spawn(f"setsid {FOREVER} & {FOREVER}", user="user"):
        eventually(lambda: running(box, "sleep") == 2)
    eventually(lambda: running(box, "sleep") == 0)


@pytest.mark.parametrize("preload", [None, []], ids=["cold", "warm"])
@pytest.mark.parametrize("sudo", [False, True])
def test_setuid_programs_work_only_with_sudo(host, users, gaps, sudo, preload):
    with host.sandbox(sudo=sudo, preload=preload) as box:
        output(box, "cp /usr/bin/id /tmp/id; chmod 4755 /tmp/id")
        seen = printed(box, "import os; os.execv('/tmp/id', ['id', '-u'])", user="user")
        assert seen == ("0" if sudo and "gvisor-setuid" not in gaps else "1000")
