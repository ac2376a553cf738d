"""The playbook runs only inside a sandbox: a fresh Debian, with no network, no systemd and none of this machine."""

import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.deploy import wheelhouse
from tests.support import debian, offline
from tests.support.tools import python_env
from tests.testhost.cache import cached

DEPLOY = wheelhouse.ROOT / "deploy"
PACKAGES = "python3-apt ca-certificates e2fsprogs git nftables python3-venv slirp4netns sudo systemd"
PACKAGES += " docker.io iptables libicu-dev libkrb5-3"
DRIVER = "hello"
"""Stands for the driver's packages. As with those, only the component non-free has it."""
SOURCES = "Types: deb\nURIs: file:/mirror\nSuites: stable\nComponents: main\nTrusted: yes\n"


def ansible():
    return python_env("ansible", "ansible-core==2.19.15", "ansible-lint==26.11.0")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_passes_ansible_lint(tmp_path):
    # A copy, since the linter leaves a cache in the project.
    project = shutil.copytree(DEPLOY / "ansible", tmp_path / "ansible")
    env = os.environ | {
        "PATH": f"{ansible()}:{os.environ['PATH']}",
        "ANSIBLE_HOME": str(tmp_path),
        "LC_ALL": "C.UTF-8",
    }
    command = [
        "ansible-lint",
        "--offline",
        "--strict",
        "--nocolor",
        "--profile=production",
        "runner-host.yml",
    ]
    done = offline.run(command, env, cwd=project, capture_output=True, text=True, input="")
    assert done.returncode == 0, done.stdout + done.stderr


def mirror():
    """An apt repository of what the playbook installs, less what the Debian image has."""

    def make(folder):
        with tarfile.open(fileobj=io.BytesIO(debian.debian_layer())) as root:
            (folder / "status").write_bytes(root.extractfile("./var/lib/dpkg/status").read())
        architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        wanted = {"main": PACKAGES.split(), "non-free": [DRIVER], "contrib": [], "non-free-firmware": []}
        for component, names in wanted.items():
            (pool := folder / "pool" / component).mkdir(parents=True)
            options = [f"Dir::State::status={folder}/status", f"Dir::Cache={pool}", "Dir::Cache::archives=."]
            flags = ["-qq", "--download-only", "--no-install-recommends", "-oDebug::NoLocking=1"]
            subprocess.run(
                ["apt-get", "install", *flags, *(f"-o{each}" for each in options), *names], check=True
            )
            (index := folder / f"dists/stable/{component}/binary-{architecture}").mkdir(parents=True)
            (index / "Packages").write_bytes(
                subprocess.check_output(["dpkg-scanpackages", f"pool/{component}"], cwd=folder)
            )
        folder.chmod(0o755)

    return cached("apt-mirror", f"{debian.debian_archive()} {PACKAGES} {DRIVER}", make)


@pytest.fixture(scope="module")
def machine(host, tmp_path_factory):
    if sys.version_info[:2] != (3, 11) or platform.freedesktop_os_release().get("VERSION_ID") != "12":
        pytest.skip("needs Debian 12 and its Python 3.11, whose wheels the throwaway root shares")
    if os.getuid() or not shutil.which("dpkg-scanpackages"):
        pytest.skip("needs root, and Debian's dpkg-dev")
    host.images.load(debian.debian_archive())
    packages = next(ansible().parent.glob("lib/*/site-packages"))
    mounts = [
        f"{packages}:/ansible",
        f"{mirror()}:/mirror",
        f"{wheelhouse.dependencies()}:/wheels",
        f"{DEPLOY}:/deploy",
    ]
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "PIP_NO_COMPILE": "1", "LC_ALL": "C.UTF-8"}
    with host.sandbox(debian.NAME, mounts=mounts, env=env, memory="4GiB", cpus=2, sudo=True) as box:
        box.write("/etc/apt/sources.list", "")
        box.write("/etc/apt/sources.list.d/debian.sources", SOURCES)
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        box.write("/root/app.pem", key)
        wheel = wheelhouse.build_wheel(tmp_path_factory.mktemp("dist"))
        box.upload(wheel, f"/root/{wheel.name}")
        shell(box, "apt-get update && apt-get install -y --no-install-recommends systemd")
        shell(box, "echo 'exit 0' > run.sh && chmod +x run.sh && tar -czf /root/runner.tar.gz run.sh")
        yield box


def shell(box, command, code=0):
    result = box.exec(command, timeout=1500)
    said = (result.stdout + result.stderr).decode()
    assert result.exit_code == code, said[-5000:]
    return said


def play(box, *flags, code=0, **changes):
    variables = {
        "source": shell(box, "ls /root/*.whl").strip(),
        "github_url": "http://127.0.0.1:9",
        "app_id": 7,
        "key": "~/app.pem",
        "org": "example",
        "archive": "/root/runner.tar.gz",
        "driver": True,
        "driver_packages": [DRIVER],
        "options": {"labels": ["a", "b"], "update": False, "env": ["NOTE=it's $HOME"]},
        "settings": {"registry_mirrors": ["mirror.test"], "strict": False},
        "admins": {"ops": ["ssh-ed25519 AAAA ops"]},
    } | changes
    local = {"ansible_connection": "local", "ansible_python_interpreter": "/usr/bin/python3"}
    named = {f"rollbox_runners_{name}": value for name, value in variables.items()}
    box.write("/root/hosts.json", json.dumps({"runners": {"hosts": {"fresh": local}, "vars": named}}))
    # Not PYTHONPATH, which pip would inherit, and so take Ansible's packages for installed.
    box.write(
        "/root/play.py",
        "import sys; sys.path.insert(0, '/ansible')\nfrom ansible.cli.playbook import main; main()",
    )
    said = shell(
        box,
        ["python3", "/root/play.py", "-i/root/hosts.json", "/deploy/ansible/runner-host.yml", *flags],
        code,
    )
    return int(re.search(r"changed=(\d+) +unreachable", said)[1]), said


@pytest.mark.long
@pytest.mark.timeout(3000)
def test_a_fresh_debian_becomes_a_runner_host_and_then_stays_as_it_is(machine):
    changed, said = play(machine, code=2, key="/root/missing.pem", repo="example/both", source="rollbox")
    assert changed == 0 and all(cause in said for cause in ("PEM file", "one of", "a wheel"))

    changed, said = play(machine, "--diff")
    assert changed > 10 and "PRIVATE KEY" not in said
    assert shell(machine, "stat -c '%a %U' /etc/rollbox/github-app.pem").split() == ["600", "root"]
    assert shell(machine, "systemctl is-enabled rollbox-runners").strip() == "enabled"
    shell(machine, f"command -v {DRIVER} && command -v dockerd && grep -q AAAA ~ops/.ssh/authorized_keys")
    shell(machine, "sudo -u ops sudo -n true")
    with_flags = "set -a; . /etc/rollbox/runners.env; "
    shell(machine, with_flags + 'test -x "$ROLLBOX_RUNNERS_RUNNER_DIR/run.sh"')
    # It accepts its flags, its settings and its key, and gets as far as this sandbox lets it.
    said = shell(machine, with_flags + "timeout 60 rollbox runners; echo exit $?")
    assert "exit 2" not in said and "Traceback" not in said and "pip install" not in said

    look = "find /etc /opt /usr/local /home -not -type d -printf '%p %m %U %T@\n' | sort"
    before = shell(machine, look)
    changed, said = play(machine)
    assert changed == 0, said
    assert shell(machine, look) == before

    assert play(machine, "--check", archive="", image="ghcr.io/example/runner:1")[0] == 1
