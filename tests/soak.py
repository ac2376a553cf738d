"""Runs many mixed sandboxes through a served host that is killed now and then: python -m tests.soak [--count N]

It passes if every outcome is the one that its work must have, and the machine ends as it began.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import rollbox
from rollbox.spec import MIB
from tests.support.footprint import Footprint
from tests.support.served import Server
from tests.support.timing import aeventually, eventually

CLIENTS = 16
ROUNDS = 10
# Bounded at 1,024 processes, which is over the limit.
BOMB = "b() { [ $1 = 0 ] || { b $(($1 - 1)) & b $(($1 - 1)); }; sleep 60; }; b 10 2>/dev/null"
SAMPLES = [{"task_id": "HumanEval/23", "completion": f"    return {each}"} for each in ("len(string)", "0")]


async def echo(host, chance):
    word = str(chance.random())
    async with host.sandbox() as box:
        return (await box.exec(["echo", word])).stdout == f"{word}\n".encode()


async def files(host, chance):
    data = chance.randbytes(chance.choice([0, 100, 100_000]))
    async with host.sandbox() as box:
        fresh = not await box.listdir()
        await box.write("a/b", data)
        return fresh and await box.read("a/b") == data


async def grading(host, chance):
    verdicts = await rollbox.aio.grade(SAMPLES, host=host)
    return [each.status for each in verdicts] == ["passed", "failed"]


async def timeout(host, chance):
    async with host.sandbox() as box:
        return (await box.exec("setsid sleep 60 & sleep 60", timeout=0.02)).status == "timeout"


async def oom(host, chance):
    async with host.sandbox(memory="16MiB") as box:
        result = await box.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=32M", "count=1"])
        return result.status == "oom" and (await box.exec(["true"])).exit_code == 0


async def fork_bomb(host, chance):
    async with host.sandbox() as box:
        await box.exec(BOMB, timeout=0.2)
        return (await box.exec(["true"])).exit_code == 0


async def cancelled(host, chance):
    async def work():
        async with host.sandbox() as box:
            await box.exec(["sleep", "600"])

    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(work(), chance.random() ** 2 / 10)
        return False
    return True


async def lease(host, chance):
    with contextlib.suppress(rollbox.SandboxClosed):
        await (await host.sandbox(ttl=0.05)).exec(["sleep", "600"])
        return False
    return True


async def forks(host, chance):
    async with host.sandbox() as box, contextlib.AsyncExitStack() as stack:
        await box.write("a", "parent")
        group = [await stack.enter_async_context(each) for each in await box.fork(2)]
        return [await each.read("a") for each in group] == [b"parent"] * 2


async def on_disk(host, chance):
    async with host.sandbox(disk="8MiB") as box:
        await box.exec("head -c 20M /dev/zero > a")
        return (await box.exec("rm a && echo room > b && cat b")).stdout == b"room\n"


# How often each is chosen, and how many sandboxes it takes.
WORK = {
    echo: (520, 1), files: (150, 1), grading: (60, 2), timeout: (60, 1), oom: (30, 1), cancelled: (80, 1),
    lease: (20, 1), fork_bomb: (2, 1), forks: (3, 3), on_disk: (2, 1),
}  # fmt: skip


def held(server):
    """What the engine process holds: descriptors, and bytes of memory."""
    [engine] = server.find_engines()
    resident = re.search(r"RssAnon:\s*(\d+)", engine.read("status"))[1]
    return len(os.listdir(f"/proc/{engine.pid}/fd")), int(resident) << 10


def disk_use(folder):
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*") if path.name != "server.log")


async def one_round(server, host, count, chance, tally):
    left = count

    async def client():
        nonlocal left
        while left > 0:
            [work] = chance.choices([*WORK], [weight for weight, _ in WORK.values()])
            left -= WORK[work][1]
            try:
                outcome = "right" if await work(host, chance) else "WRONG"
            except rollbox.RollboxError as error:
                outcome = f"RAISED {error!r}"
            tally[work.__name__, outcome] += WORK[work][1]

    async def kill_the_server():
        await aeventually(lambda: left < count / 2, 36000)
        await asyncio.to_thread(lambda: (server.kill(), server.start()))

    await asyncio.gather(kill_the_server(), *(client() for _ in range(CLIENTS)))
    for attempt in itertools.count():
        if not (live := await host.sandboxes()):
            return
        assert attempt < 300, f"{len(live)} sandboxes are left"
        await asyncio.sleep(0.1)


async def drive(server, footprint, count, rounds, seed):
    tally, chance, history = collections.Counter(), random.Random(seed), []
    async with rollbox.aio.connect(server.url, token=server.token) as host:
        for number in range(1, rounds + 1):
            began = time.monotonic()
            await one_round(server, host, count // rounds, chance, tally)
            rate = count // rounds / (time.monotonic() - began)
            tasks = len(footprint.processes())
            history.append((*held(server), disk_use(server.folder), tasks, len(footprint.cgroups())))
            descriptors, memory, disk, _, cgroups = history[-1]
            print(
                f"round {number}: {rate:.0f} a second; the engine holds {descriptors} descriptors and "
                f"{memory / MIB:.0f} MiB; {tasks} processes, {cgroups} cgroups, {disk / MIB:.1f} MiB on disk",
                flush=True,
            )
    return tally, history


def soak(folder, count, rounds=ROUNDS, seed=0):
    """What went wrong, as lines."""
    footprint = Footprint(folder)
    with Server(folder, {"processes": 128}) as server:
        footprint.processes()
        tally, history = asyncio.run(drive(server, footprint, count, rounds, seed))
    print(*(f"{number:>8} {work}: {outcome}" for (work, outcome), number in sorted(tally.items())), sep="\n")
    wrong = [f"{work}: {outcome}" for work, outcome in tally if outcome != "right"]
    # The first half fills the pools, and the record of why each recent sandbox ended.
    middle, last = history[(rounds - 1) // 2], history[-1]
    for name, before, after, room in zip(
        ("descriptors", "memory", "disk"), middle, last, (32, 16 * MIB, MIB), strict=False
    ):
        wrong += [f"{name} grew from {before} to {after}"] * (after > before + room)
    with contextlib.suppress(AssertionError, TimeoutError):
        eventually(lambda: not footprint.leftovers())
    return wrong + [f"left behind: {kind} {each}" for kind, each in footprint.leftovers().items()]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--count", type=int, default=200_000, help="how many sandboxes")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        wrong = soak(Path(folder), args.count, seed=args.seed)
    print(*wrong or ["The soak passed."], sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
