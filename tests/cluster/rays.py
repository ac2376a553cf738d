"""Real Ray nodes, for the `offline` folder. A worker has network and PID namespaces of its own, and no route out."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import rollbox
from tests.network.world import ip
from tests.support.footprint import descendants
from tests.support.timing import eventually, scaled
from tests.support.tools import SOURCE, python_env

HEAD = "198.51.100.1"
ADDRESS = f"{HEAD}:6379"
_BRIDGE = "rays"
# Unless it is told these, a raylet gives its agents only 15 s to start.
_PORTS = ("dashboard-agent-listen", "dashboard-agent-grpc", "runtime-env-agent", "metrics-export")
_LIGHT = {
    "PYTHONDONTWRITEBYTECODE": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
}


def install():
    """Variables under which this Python has Ray. Its own environment stays the sandboxes' `host` image."""
    [packages] = python_env("ray", "ray==2.61.0", with_rollbox=True).parent.glob("lib/python*/site-packages")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    return os.environ | _LIGHT | token | {"PYTHONPATH": f"{SOURCE}:{packages}"}


class Node:
    """`shell` runs in its namespaces first."""

    def __init__(self, folder, number, *flags, env=None, prefix=(), shell=":"):
        self.folder = Path(folder, f"node-{number}")
        self.folder.mkdir()
        self.address = f"198.51.100.{number}"
        self._device = f"to-node-{number}"
        self.settings = {name: str(self.folder / name) for name in ("home", "runtime_dir", "disk_dir")}
        variables = {f"ROLLBOX_{name.upper()}": value for name, value in self.settings.items()}
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
        start += [f"--node-ip-address={self.address}", f"--object-store-memory={80 << 20}", *flags]
        start += [
            "--include-log-monitor=false",
            *(f"--{name}-port={7001 + n}" for n, name in enumerate(_PORTS)),
        ]
        own = [] if self.address == HEAD else ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        script = f'echo; read _; {shell}; "$@"; exit $?'
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                [*own, *prefix, "sh", "-c", script, "sh", *start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | variables | (env or {}),
            )
        self.process.stdout.readline()
        if own:
            ip(
                f"link add {self._device} type veth peer name eth0 netns {self.process.pid}",
                f"link set {self._device} master {_BRIDGE} up",
            )
            inside = ["nsenter", f"--net=/proc/{self.process.pid}/ns/net"]
            ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up", prefix=inside)
        self.process.stdin.close()

    def wait(self):
        said = b""
        while b"Ray runtime started" not in said:
            line = self.process.stdout.readline()
            assert line, said.decode() + (self.folder / "log").read_text()
            said += line
        return self

    def cut_off(self):
        """Its packets are dropped, and it is not told."""
        ip(f"link set {self._device} nomaster")

    def reconnect(self):
        ip(f"link set {self._device} master {_BRIDGE}")

    def kill(self):
        """As a power cut would. Its cgroups are this machine's, so the next engine is made to sweep them."""
        tasks = descendants(self.process.pid)
        self.process.kill()
        for task in tasks:
            task.signal(signal.SIGKILL)
        self.process.wait(scaled(60))
        self.process.stdout.close()
        eventually(lambda: not any(task.alive for task in tasks), 60)
        if any(Path(self.settings["runtime_dir"]).glob("*.engine")):
            rollbox.connect(settings=self.settings).close()


class Rays:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = []

    def start(self, *flags, **options):
        self.nodes.append(Node(self.folder, len(self.nodes) + 1, *flags, **options))
        return self.nodes[-1]

    def worker(self, *flags, **options):
        """One at a time: nodes that share a machine and start together can pick the same socket."""
        return self.start(f"--address={ADDRESS}", *flags, **options).wait()


@contextlib.contextmanager
def cluster(*head_flags, env=None):
    """A head, to which this process is connected."""
    import ray

    # Short, for Ray's sockets.
    rays = Rays(tempfile.mkdtemp(prefix="rays-", dir="/tmp"))
    ip(f"link add {_BRIDGE} type bridge", f"address add {HEAD}/24 dev {_BRIDGE}", f"link set {_BRIDGE} up")
    # A bridge takes the lowest address of its ports, and would change it as nodes come and go.
    ip(f"link set {_BRIDGE} address 02:00:00:00:00:01")
    os.environ["RAY_ADDRESS"] = ADDRESS
    try:
        flags = ["--head", "--include-dashboard=false", "--no-monitor", f"--temp-dir={rays.folder}/ray"]
        rays.start(*flags, *head_flags, env=env).wait()
        ray.init(ADDRESS, _node_ip_address=HEAD, logging_level="ERROR")
        yield rays
    finally:
        ray.shutdown()
        del os.environ["RAY_ADDRESS"]
        for node in reversed(rays.nodes):
            node.kill()
        ip(f"link delete {_BRIDGE}")
        shutil.rmtree(rays.folder, ignore_errors=True)


@contextlib.contextmanager
def contract_host(settings):
    """Engines of its own, on the cluster that RAY_ADDRESS names. An embedded caller may mount any directory."""
    assert os.environ.get("RAY_ADDRESS") == ADDRESS, (
        "tests/cluster/offline/test_contract.py starts the cluster"
    )
    name, cpus = os.urandom(4).hex(), len(os.sched_getaffinity(0))
    try:
        with rollbox.ray.connect(
            name=name, cpus_per_node=cpus, settings={"mounts": ["/"], **settings}
        ) as host:
            yield host
    finally:
        rollbox.ray.shutdown(name)


def engine_tasks(without):
    actors = [task for task in descendants(1) if task.command.startswith("ray::NodeActor")]
    return {task for actor in actors for task in descendants(actor.pid, without)}
