"""No package carries Packer's Amazon plugin, so of the source only the syntax is checked."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from rollbox.cli import _parser
from tests.support import offline
from tests.support.tools import conda_program

DEPLOY = Path(__file__).parents[2] / "deploy"
URL = "git+https://git.example.org/team/rollbox@v1"
STAND_IN = '#!/bin/sh\n{ printf %s "${0##*/}"; printf " \'%s\'" "$@"; echo; } >> /calls\n'


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_packer_accepts_the_template(tmp_path):
    program = conda_program("packer", "packer=1.15.1")
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "CHECKPOINT_DISABLE": "1"}

    def packer(*arguments, error=None):
        done = offline.run([program, *arguments], env, capture_output=True, text=True)
        assert (done.returncode != 0) == bool(error) and (error or "") in done.stdout, (
            done.stdout + done.stderr
        )

    packer("fmt", "-check", "-diff", DEPLOY / "packer")
    packer("validate", "-syntax-only", DEPLOY / "packer")

    # With Packer's own empty builder in the plugin's place, all the rest is evaluated.
    shutil.copytree(DEPLOY / "systemd", tmp_path / "systemd")
    copy = shutil.copytree(DEPLOY / "packer", tmp_path / "packer")
    (copy / "source.pkr.hcl").write_text('source "null" "rollbox" {\n  communicator = "none"\n}\n')
    (copy / "build.pkr.hcl").write_text((copy / "build.pkr.hcl").read_text().replace("amazon-ebs", "null"))
    (wheel := tmp_path / "rollbox-1-py3-none-any.whl").touch()
    packer("validate", f"-var=rollbox={wheel}", copy)
    packer("validate", f"-var=rollbox={URL}", "-var=architecture=arm64", '-var=images=["a", "b"]', copy)
    packer(
        "validate", f"-var=rollbox={URL.replace('//', '//me:secret@')}", copy, error="A password in the URL"
    )


@pytest.mark.parametrize(
    ("source", "requirement"), [(URL, f"rollbox[aws] @ {URL}"), ("/tmp/a b.whl", "/tmp/a b.whl[aws]")]
)
def test_the_script_in_a_sandbox_with_stand_ins_for_what_it_calls(box, source, requirement):
    tools = ("apt-get", "cloud-init", "curl", "dpkg", "python3", "systemctl")
    box.exec(
        "mkdir -p /fake /opt/rollbox/bin /usr/local/bin /tmp/rollbox-build /etc/systemd/system /etc/apt/mirrors"
    )
    for path in (*(f"/fake/{name}" for name in tools), "/opt/rollbox/bin/pip", "/opt/rollbox/bin/rollbox"):
        box.write(path, STAND_IN)
    if box.exec("chmod +x /fake/* /opt/rollbox/bin/*; test -w /usr/local/bin").exit_code:
        pytest.skip("needs root, to write to the sandbox's /usr")
    box.write("/etc/apt/mirrors/debian.list", "# a comment\nhttps://mirror.example.org/debian\tpriority:1\n")
    box.write("/tmp/rollbox-build/rollbox.service", "")
    box.write("provision.sh", (DEPLOY / "packer/provision.sh").read_bytes())
    env = {"SOURCE": source, "IMAGES": "a:1 b", "FIRECRACKER_SHA256": "0" * 64}
    done = box.exec(["bash", "provision.sh"], env=env | {"PATH": "/fake:/usr/local/bin:/usr/bin:/bin"})
    assert done.exit_code == 0, done.stderr
    calls = [shlex.split(line) for line in box.read("/calls").decode().splitlines()]
    assert ["pip", "install", "--no-cache-dir", requirement] in calls
    ours = [call[1:] for call in calls if call[0] == "rollbox"]
    setup, *_, host, first, second = (_parser(call).parse_args(call) for call in ours)
    assert (setup.debian_mirror, setup.sha256) == ("https://mirror.example.org/debian", "0" * 64)
    assert [each.image for each in (host, first, second)] == ["host", "a:1", "b"]
    assert box.stat("/etc/systemd/system/rollbox.service").kind == "file"
