"""What the lab's harness adds to a rollout, and how quickly it reports a large sweep."""

import collections
import csv
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import uvloop

import rollbox
from benchmarks.measure import Row, duration, interleave, timed
from rollbox.lab import page, report, results, workloads
from rollbox.lab.drive import Load
from rollbox.lab.meter import Meter
from rollbox.lab.plan import make_plan
from rollbox.spec import KIB, MIB
from tests.lab.synthetic import write_sweep

_SECONDS = 0.5


async def _rollout_seconds(*, harnessed: bool) -> float:
    plan = make_plan({"command": "exec sleep 0.005", "seconds": _SECONDS})
    run, dice = workloads.prepare("command", plan).run, random.Random()
    async with rollbox.aio.connect() as host:
        if harnessed:
            load = Load(host.sandbox, run, plan, 1, meter := Meter(host.info), "seed")
            await load.run()
            await meter.readings()
            return 1 / load.throughput
        for seconds in (plan.warmup, _SECONDS):
            began, count = time.perf_counter(), 0
            while (taken := time.perf_counter() - began) < seconds:
                async with host.sandbox() as box:
                    await run(box, dice)
                count += 1
        return taken / count


def lab_harness(_: Path) -> Iterator[Row]:
    medians = interleave(
        {
            "ours": lambda: uvloop.run(_rollout_seconds(harnessed=True)),
            "bare": lambda: uvloop.run(_rollout_seconds(harnessed=False)),
        },
        rounds=25,
    )
    ours, bare = medians["ours"], medians["bare"]
    yield Row(
        "A short rollout in `lab sweep`",
        duration(ours),
        f"a bare loop: {duration(bare)}",
        ours / bare,
        most=1.05,
    )


def lab_report(folder: Path) -> Iterator[Row]:
    run = write_sweep(folder / "million", 27_784, policies=["shared", "unpinned"], group_size=8)

    def read() -> None:
        with open(run / results.SAMPLES, newline="") as file:
            collections.deque(csv.reader(file), 0)

    def ours() -> None:
        built = report.build(run, "100ms")
        page.render(built)
        results.pretty(built)

    medians = interleave({"ours": lambda: timed(ours), "read": lambda: timed(read)}, rounds=3)
    peer = f"reading them with `csv.reader`: {duration(medians['read'])}"
    yield Row(
        "Report a million rows", duration(medians["ours"]), peer, medians["ours"] / medians["read"], most=3
    )
    command = [sys.executable, "-m", "rollbox", "lab", "report", run, "--objective", "100ms"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    peak = usage.ru_maxrss * KIB / MIB
    yield Row("Peak memory of that `lab report`", f"{peak:.0f} MiB", "", peak, " MiB", most=1024)
