"""The agent, built with AddressSanitizer and UndefinedBehaviorSanitizer, under real work and under nonsense."""

import asyncio
import contextlib
import itertools
import os
import random
import socket
import stat
import struct
import time

import pytest

from rollbox.guest import wire
from rollbox.guest.connection import Guest
from rollbox.guest.entries import EntryReader

pytestmark = pytest.mark.slow

DATA = random.Random(0).randbytes(3 << 20)


def shell(script, **fields):
    return wire.Command(wire.JOB_EXEC, f"sh\0-c\0{script}\0".encode(), **fields)


def files(operation, path, extra="", **fields):
    return wire.Command(wire.JOB_FILES, f"{operation}\0{path}\0{extra}\0".encode(), **fields)


def entry(mode, name=b"", target=b"", content=b""):
    return (
        struct.pack("<IIIIIIQq", mode, 0, 0, len(name), len(target), 0, len(content), 1)
        + name
        + target
        + content
    )


TREE = (
    entry(stat.S_IFDIR | 0o755)
    + entry(stat.S_IFREG | 0o644, b"a/b", b"", b"data")
    + entry(stat.S_IFLNK, b"l", b"a")
)


@contextlib.asynccontextmanager
async def connected(agent):
    guest = Guest(lambda _: None)
    await guest.attach(agent.connect())
    try:
        yield guest
    finally:
        guest.detach()


async def finish(guest, command, data=None):
    job = guest.start(command)

    async def feed():
        await job.write(data or b"")
        job.end_input()

    feeding, pieces = asyncio.ensure_future(feed()), []
    while piece := await job.read():
        pieces += [piece[1]] * (piece[0] == 0)
    await feeding
    return job.ending.exit_code, b"".join(pieces)


async def test_commands(agent):
    async with connected(agent) as guest:
        guest.prepare()
        assert await finish(guest, shell("cat; exit 3", flags=wire.WITH_INPUT), DATA) == (3, DATA)
        capped = shell("cat", flags=wire.WITH_INPUT, max_output=200_001)
        assert await finish(guest, capped, DATA) == (0, DATA[:100_001] + DATA[-100_000:])
        terminal = shell("stty size; cat", flags=wire.WITH_INPUT | wire.WITH_PTY, size_or_port=5 << 16 | 7)
        assert await finish(guest, terminal) == (0, b"5 7\r\n")
        excused = shell("setsid sleep 100 & sleep 100", timeout=0.1, flags=wire.EXCUSE_CPU_WAIT)
        assert await finish(guest, excused) == (137, b"")
        assert await finish(guest, wire.Command(wire.JOB_EXEC, b"missing\0", b"PATH=:/a::\0")) == (127, b"")
        assert await finish(guest, wire.Command(wire.JOB_PYTHON, b"cat\0/proc/self/fd/3\0", source=b"x")) == (
            0,
            b"x",
        )
        await finish(
            guest, shell(r"mkdir /etc; printf 'a\n:::\nme:x:0:0::/tmp\n' | tee /etc/group > /etc/passwd")
        )
        assert await finish(guest, shell("echo $HOME", user=b"me")) == (0, b"/tmp\n")
        results = await asyncio.gather(*(finish(guest, shell(f"sleep 100 & echo {n}")) for n in range(40)))
        assert results == [(0, b"%d\n" % number) for number in range(40)]
        for kind in (wire.JOB_PAUSE, wire.JOB_RESUME):
            assert await finish(guest, wire.Command(kind)) == (0, b"")
        assert wire.USAGE.unpack((await finish(guest, wire.Command(wire.JOB_USAGE)))[1])[-1] == 40
        assert (await finish(guest, wire.Command(wire.JOB_PORT, size_or_port=1)))[0]


@pytest.mark.parametrize("source", [b"small", DATA], ids=["used", "dismissed"])
async def test_a_process_that_was_forked_ahead(agent, source):
    async with connected(agent) as guest:
        guest.prepare()
        command = wire.Command(wire.JOB_PYTHON, b"cat\0/proc/self/fd/3\0", source=source)
        assert await finish(guest, command) == (0, source)


async def test_files(agent):
    async with connected(agent) as guest:
        assert await finish(guest, files("write", "/tmp/d/e/f", "384", flags=wire.WITH_INPUT), DATA) == (
            0,
            b"",
        )
        assert await finish(guest, files("read", "/tmp/d/e/f")) == (0, DATA)
        assert await finish(guest, files("unpack", "/tmp/tree", flags=wire.WITH_INPUT), TREE) == (0, b"")
        assert await finish(guest, files("rename", "/tmp/tree", "/tmp/moved")) == (0, b"")
        stream = [b"", (await finish(guest, files("pack", "/tmp/moved/a/b")))[1]]
        assert (await EntryReader(lambda: asyncio.sleep(0, stream.pop())).next()).size == 4
        await finish(guest, shell(f"mkdir -p /tmp/deep/{'a/' * 600} /tmp/long/{('x' * 250 + '/') * 20}"))
        for path in ("/tmp/deep", "/tmp/long"):
            assert (await finish(guest, files("pack", path)))[0] == 36
            assert await finish(guest, files("remove", path)) == (0, b"")


async def test_jobs_go_on_over_a_new_connection(agent):
    async with connected(agent) as guest:
        job, seen = guest.start(shell("seq 300000")), []
        while piece := await job.read():
            seen.append(piece[1])
            if len(seen) % 7 == 0:
                await guest.attach(agent.connect())
        assert b"".join(seen) == b"".join(b"%d\n" % number for number in range(1, 300_001))


EDGES = [0, 1, 2, 3, 7, 8, 64, 255, 4095, 4096, 65535, 65536, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]


def damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([0, 0, 1, 1, 4])):
        at = chance.randrange(len(data) + 1)
        match chance.randrange(4):
            case 0:
                data[at & ~3 : (at & ~3) + 4] = wire.U32.pack(chance.choice(EDGES))
            case 1:
                data[at : at + 1] = chance.randbytes(1)
            case 2:
                del data[at:]
            case 3:
                data[at:at] = b"A" * chance.choice([1, 300, 5000])
    return bytes(data)


def nonsense(chance, number):
    """A job and some requests about it. Mostly well framed, so that they get as far as their parsers."""
    command = chance.choice(
        [
            wire.Command(
                wire.JOB_EXEC,
                b"cat\0",
                b"A=1\0PATH=/bin\0",
                b"0:0",
                flags=chance.randrange(16),
                cpus=b"\xff" * 8,
                width=1,
            ),
            wire.Command(wire.JOB_EXEC, b"seq\x0099999\0", max_output=chance.choice(EDGES), timeout=0.01),
            files("unpack", "/tmp/fuzz", flags=wire.WITH_INPUT),
            files(
                chance.choice(["read", "write", "stat", "list", "pack", "mkdir", "rename"]),
                "/tmp/fuzz/a",
                "/tmp/b",
            ),
            wire.Command(chance.randrange(3, 8), size_or_port=1),
        ]
    )
    bodies = [(wire.START, wire.start(number, command)[wire.HEADER.size :]), (wire.INPUT, bytes(8) + TREE)]
    bodies.insert(0, (wire.PREPARE, b"/bin/sh\0/missing\0"))
    for _ in range(chance.randrange(6)):
        value = chance.choice(EDGES) << chance.choice([0, 0, 32]) | chance.choice([0, chance.choice(EDGES)])
        bodies.append((chance.randrange(1, 12), wire.U64.pack(value)))
    bodies = [(kind, damaged(chance, body)) for kind, body in bodies]
    frames = b"".join(wire.HEADER.pack(len(body), kind, number) + body for kind, body in bodies)
    return damaged(chance, frames) if chance.random() < 0.1 else frames


async def test_malformed_frames_cost_a_connection_and_nothing_more(agent):
    """`make fuzz` has it go on for some seconds, with a new seed."""
    seconds = float(os.environ.get("ROLLBOX_TEST_FUZZ_SECONDS", 0))
    chance, end = random.Random(seed := time.time_ns() if seconds else 1), time.monotonic() + seconds
    for batch in itertools.takewhile(lambda batch: batch < 6 or time.monotonic() < end, itertools.count()):
        print(f"\rseed {seed}: {100 * (batch + 1)} inputs", end="")
        for number in range(batch * 100 + 1, batch * 100 + 101):
            with agent.connect() as connection, contextlib.suppress(ConnectionError):
                connection.sendall(nonsense(chance, number))
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(1 << 16):
                    pass
        async with connected(agent) as guest:
            guest._last_job = (1 << 30) + 10 * batch
            await finish(guest, wire.Command(wire.JOB_RESUME))
            await finish(guest, shell("kill -9 -1"))
            await guest.attach(agent.connect())
            assert await finish(guest, shell("echo alive")) == (0, b"alive\n")
