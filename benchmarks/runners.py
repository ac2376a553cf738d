"""CI runners: how soon a slot asks for its next registration, and whether anything grows from job to job."""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import pytest

import rollbox
from benchmarks.measure import Row, Unavailable, duration, interleave
from benchmarks.peers import private_docker
from rollbox.spec import MIB
from tests.runners.site import Site, open_site
from tests.support.docker import docker_image
from tests.support.timing import eventually

_JOBS = {
    "nothing": "true",
    "1 GiB and 20,000 files": "head -c 1G /dev/zero >big; mkdir many; cd many; seq 20000 | xargs touch",
}
_ROUNDS = 5
_MANY, _WARM_UP = 200, 20


def _turnaround(site: Site, script: str) -> float:
    """From the job's last report to GitHub, until GitHub is asked for the next runner."""
    site.await_states("waiting")
    asked = len(site.github.registered_at)
    job = site.begin(script)
    site.finish(job)
    eventually(lambda: len(site.github.registered_at) > asked)
    return site.github.registered_at[asked] - job.ended_at


def _bare_dockerd(folder: Path) -> float:
    """Until it listens, by its own log. It has no bridge and no firewall to set up, so it does less."""
    parent, began = Path(tempfile.mkdtemp(dir=folder)), time.time()
    with private_docker(parent):
        log = next(parent.glob("*/log"))
        line = eventually(lambda: re.search(r'time="(\S+)".*API listen on', log.read_text()))
    return datetime.fromisoformat(line[1]).timestamp() - began


def runner_turnaround(folder: Path) -> Iterator[Row]:
    folder = Path(tempfile.mkdtemp(dir=folder))
    with rollbox.connect() as host:
        try:
            image = docker_image(host, folder)
        except pytest.skip.Exception as reason:
            raise Unavailable(str(reason)) from None
    with open_site(folder) as site:
        site.start(image=image, docker="on", memory="2GiB", disk="8GiB")
        blocks = {name: lambda script=script: _turnaround(site, script) for name, script in _JOBS.items()}
        seconds = interleave({"dockerd": lambda: _bare_dockerd(folder), **blocks}, _ROUNDS, settle=0.5)
    peer = f"a bare `dockerd` starts in {duration(seconds['dockerd'])}"
    for name in _JOBS:
        work = f"A CI slot with Docker is clean again, after a job that wrote {name}"
        yield Row(work, duration(seconds[name]), peer, seconds[name] / seconds["dockerd"], most=2)


def _footprint(site: Site) -> tuple[int, int, int]:
    """The daemon's and the supervisor's memory, their descriptors, and the disk that they hold."""
    site.await_states("waiting")
    time.sleep(1)
    processes = [Path(f"/proc/{pid}") for pid in (site.daemon.pid, *site.supervisors())]
    memory = sum(int(re.search(r"RssAnon:\s+(\d+)", (each / "status").read_text())[1]) for each in processes)
    disk = sum(path.lstat().st_blocks * 512 for path in site.folder.rglob("*") if path != site.log)
    # A sandbox's disk is a file with no name.
    for loop in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            if loop.read_text().startswith(str(site.folder)):
                disk += int((loop.parents[1] / "size").read_text()) * 512
    return memory * 1024, sum(len(list((each / "fd").iterdir())) for each in processes), disk


def runner_endurance(folder: Path) -> Iterator[Row]:
    if not shutil.which("slirp4netns"):
        raise Unavailable("slirp4netns is not on PATH")
    with open_site(Path(tempfile.mkdtemp(dir=folder))) as site:
        site.start()
        readings = []
        for count in (_WARM_UP, _MANY):
            for _ in range(count):
                site.job("head -c 4M /dev/zero >file")
            readings.append(_footprint(site))
    names = ("memory of the daemon and its slot", MIB, " MiB"), ("open files", 1, ""), ("disk", MIB, " MiB")
    for (name, scale, unit), before, after in zip(names, *readings, strict=True):
        shown = [f"{value / scale:.4g}{unit}" for value in (after, before)]
        yield Row(
            f"After {_MANY} more CI jobs: {name}", shown[0], f"{shown[1]} before", after / before, most=1.05
        )
