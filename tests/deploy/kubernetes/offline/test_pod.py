"""The chart's container, under runc with the privileges that the chart asks for.

It stands in for a kubelet and the image: the root is this machine's /usr and this checkout's environment.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest

import rollbox
from tests.deploy.kubernetes.chart import FOLDER, pod_of, runc_program
from tests.support.timing import eventually, scaled
from tests.support.tools import SOURCE

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::rollbox.WeakerIsolation")]

URL, TOKEN, FIRST_ID = "http://127.0.0.1:7655", "test-token", 10 << 16
# What containerd covers unless procMount is Unmasked.
MASKED = ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"]


def _bind(source, target, *options):
    return {"type": "bind", "source": str(source), "destination": str(target), "options": ["rbind", *options]}


def _own_capabilities():
    held = int(re.search(r"CapBnd:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    names = subprocess.check_output(["setpriv", "--list-caps"], text=True).upper().split()
    return [name for bit, name in enumerate(names) if held >> bit & 1]


def _bundle(folder, pod):
    """The OCI configuration that a runtime makes of a pod."""
    [container] = pod["containers"]
    context, root = container["securityContext"], folder / "root"
    privileged, owner = context.get("privileged", False), 0 if pod["hostUsers"] else FIRST_ID
    shown = {"/usr", "/etc/alternatives", sys.prefix, sys.base_prefix, str(SOURCE), str(FOLDER / "image")}
    volumes = {each["mountPath"]: folder / each["name"] for each in container["volumeMounts"]}
    for path in (*volumes.values(), root / "etc"):
        path.mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    for path in (root, *volumes.values(), *root.rglob("*")):
        os.lchown(path, owner, owner)
    env = {each["name"]: each.get("value", TOKEN) for each in container["env"]}
    env |= {"PATH": f"{sys.prefix}/bin:{FOLDER}/image:/usr/sbin:/usr/bin", "PYTHONPATH": str(SOURCE)}
    env |= {"ROLLBOX_HOME": "/var/lib/rollbox", "ROLLBOX_DISK_DIR": "/var/lib/rollbox/disks"}
    capabilities = [
        f"CAP_{name}" for name in (_own_capabilities() if privileged else context["capabilities"]["add"])
    ]
    maps = [{"containerID": 0, "hostID": FIRST_ID, "size": 1 << 16}]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": context["readOnlyRootFilesystem"]},
        "process": {
            "args": ["rollbox-enter", *container["args"]],
            "env": [f"{name}={value}" for name, value in env.items()],
            "cwd": "/",
            "user": {"uid": context["runAsUser"], "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": context.get("allowPrivilegeEscalation") is False,
        },
        "mounts": [
            {"type": "proc", "source": "proc", "destination": "/proc"},
            {"type": "tmpfs", "source": "tmpfs", "destination": "/dev", "options": ["mode=755"]},
            {"type": "devpts", "source": "devpts", "destination": "/dev/pts", "options": ["newinstance"]},
            _bind("/sys", "/sys", *["ro"] * (not privileged)),
            *(_bind(source, target) for target, source in volumes.items()),
            *(_bind(path, path, "ro") for path in sorted(shown)),
        ],
        "linux": {
            "namespaces": [
                {"type": name} for name in ("pid", "mount", "ipc", "uts", *["user"] * bool(owner))
            ],
            **({"uidMappings": maps, "gidMappings": maps} if owner else {}),
            "maskedPaths": [] if privileged or context.get("procMount") == "Unmasked" else MASKED,
            "resources": {"devices": [{"allow": privileged, "access": "rwm"}]},
        },
    }


@contextlib.contextmanager
def running(pod):
    if os.getuid() or not runc_program():
        pytest.skip("needs root and runc")
    # The pod's root must be able to reach its own folder.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "config.json").write_text(json.dumps(_bundle(folder, pod)))
        runc, container = [runc_program(), f"--root={folder}/state"], f"rollbox-pod-{os.urandom(4).hex()}"
        with open(folder / "log", "wb") as log:
            process = subprocess.Popen(
                [*runc, "run", f"--bundle={folder}", container], stdout=log, stderr=log
            )

        def has_started():
            if process.poll() is not None:
                pytest.fail((folder / "log").read_text())
            time.sleep(0.2)
            return probe(pod) == 200

        try:
            eventually(has_started, 120)
            yield process, [*runc, "exec", container]
        finally:
            subprocess.run([*runc, "kill", container, "KILL"], capture_output=True)
            process.wait(scaled(60))
            subprocess.run([*runc, "delete", "--force", container], capture_output=True)


def probe(pod):
    with contextlib.suppress(httpx.TransportError):
        path = pod["containers"][0]["readinessProbe"]["httpGet"]["path"]
        return httpx.get(URL + path, trust_env=False, timeout=scaled(20)).status_code


@pytest.mark.parametrize(("privilege", "gaps"), [("none", {"no-cgroups", "no-network"}), ("full", set())])
def test_it_runs_sandboxes_and_drains_before_it_stops(privilege, gaps):
    pod = pod_of({"privilege": privilege})
    with running(pod) as (process, inside), rollbox.connect(URL, token=TOKEN) as host:
        box = host.sandbox(memory="64MiB")
        assert box.exec("whoami; ls /proc/1/root/var/lib/rollbox", user="user").stdout == b"user\n"
        assert (
            box.exec(["python3", "-c", "b = b'x' * (1 << 30); import time; time.sleep(60)"]).status == "oom"
        )
        with box.fork()[0] as fork:
            assert fork.exec("echo changed > /etc/mine").exit_code == 0
        found = {problem.name for problem in host.info().problems}
        assert gaps <= found
        assert not found & ({"no-cgroups", "single-id"} - gaps)

        with subprocess.Popen(
            [*inside, *pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]]
        ) as hook:
            eventually(lambda: time.sleep(0.2) or probe(pod) == 503, 60)
            with pytest.raises(rollbox.Busy):
                host.sandbox()
            assert box.exec("echo still here").stdout == b"still here\n"
            assert hook.poll() is None
            box.close()
            assert hook.wait(scaled(60)) == 0
        process.send_signal(signal.SIGTERM)
        assert process.wait(scaled(60)) == 0


def test_a_pod_that_cannot_isolate_never_becomes_ready():
    pod = pod_of({})
    del pod["containers"][0]["securityContext"]["procMount"]
    with pytest.raises(pytest.fail.Exception, match="procMount: Unmasked"), running(pod):
        pass
