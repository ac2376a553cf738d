"""The server's hold on its engine processes: the newest, and those that still have sandboxes from before it."""

import asyncio
import contextlib
import functools
import os
import shutil
import socket
import subprocess
from collections import defaultdict
from typing import Any, Protocol

from rollbox.client.served.driver import ServedDriver
from rollbox.client.served.link import Link
from rollbox.client.served.protocol import Channel, Moved, encode
from rollbox.errors import Fault, RollboxError
from rollbox.server import launch, logs
from rollbox.server.control import Admission, Load, Orders, Report, Role
from rollbox.server.logs import log
from rollbox.server.state import State
from rollbox.server.tokens import DEFAULT, Keyring, Token
from rollbox.settings import Settings

_SYNC_SECONDS = 0.5
_ANSWER_SECONDS = 30.0
_EXIT_SECONDS = 30.0


class Entrance(Protocol):
    name: str

    async def hand_over(self, connection: socket.socket, token: Token, role: Role) -> None: ...


class _Member:
    link: Link

    def __init__(self, name: str, door: socket.socket, process: "subprocess.Popen[bytes] | None") -> None:
        self.name = name
        self.door = door
        """Connections are handed over through it, and its closing tells each end of the other's death."""
        self.process = process
        self.loads: dict[str, Load] = {}
        self._sending = asyncio.Lock()

    async def hand_over(self, connection: socket.socket, token: Token, role: Role) -> None:
        async with self._sending:
            while True:
                try:
                    socket.send_fds(self.door, [encode(Admission(token, role))], [connection.fileno()])
                    return
                except BlockingIOError:
                    await asyncio.sleep(0.002)

    async def dial(self, token: Token, role: Role, channel: Channel) -> None:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            await self.hand_over(theirs, token, role)
            undo.pop_all()
        await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=ours)


class Engines:
    clustered = False

    def __init__(self, settings: Settings, state: State, keyring: Keyring) -> None:
        self.draining = False
        self._settings = settings
        self._state = state
        self._keyring = keyring
        self._members: dict[str, _Member] = {}
        self._newest: _Member | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._fingerprint = launch.fingerprint(settings)
        self._syncing = asyncio.Lock()
        self._changed = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self._newest is not None

    @property
    def sandboxes(self) -> int:
        """Of all tenants, with those that wait in the queue, as of the last `sync`."""
        return sum(load.sandboxes for member in self._members.values() for load in member.loads.values())

    async def open(self) -> None:
        files = os.listdir(self._state.path)
        for name in sorted({file.rpartition(".")[0] for file in files if file.endswith((".sock", ".log"))}):
            try:
                await self._join(name, None)
            except (OSError, RollboxError):
                self._sweep(name)
        same = (each for name, each in self._members.items() if name.startswith(self._fingerprint))
        await self._promote(next(same, None))
        self._watching = asyncio.create_task(self._watch())

    async def _promote(self, member: _Member | None) -> None:
        if not member:
            name = f"{self._fingerprint}-{os.urandom(4).hex()}"
            try:
                process = await asyncio.to_thread(launch.launch, self._settings, self._state.path, name)
                self._children.append(process)
                member = await self._join(name, process)
            except (OSError, RollboxError) as error:
                self._sweep(name)
                raise (
                    Fault(f"the engine process did not start: {error}")
                    if isinstance(error, OSError)
                    else error
                ) from None
            log("engine started", engine=name, pid=process.pid)
        await self._sync(member)
        self._newest = member if member.name in self._members else None

    async def _join(self, name: str, process: "subprocess.Popen[bytes] | None") -> _Member:
        door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        member = _Member(name, door, process)

        async def dial(_: str, channel: Channel) -> None:
            if door.fileno() < 0:
                raise Moved("the engine process has ended")
            await member.dial(Token(DEFAULT, ""), "control", channel)

        try:
            door.setblocking(False)
            door.connect(self._state.address(f"{name}.sock"))
            while True:
                try:
                    member.link = await Link(dial, _ANSWER_SECONDS).open(patient=False)
                    break
                except Fault:
                    # One that is only slow still has its sandboxes, and must not be swept.
                    with contextlib.suppress(BlockingIOError):
                        door.recv(1)
                        raise
                    log("engine silent", "warning", engine=name)
        except BaseException:
            door.close()
            raise
        self._members[name] = member
        asyncio.get_running_loop().add_reader(door.fileno(), self._lose, member)
        return member

    def _lose(self, member: _Member) -> None:
        self._let_go(member)
        if member is self._newest:
            self._newest = None
            cause = launch.last_words(f"{self._state.path}/{member.name}.log")
            log("engine lost", "error", engine=member.name, cause=cause)
        else:
            log("engine ended", engine=member.name)
        self._sweep(member.name)
        self._changed.set()

    def _let_go(self, member: _Member) -> None:
        del self._members[member.name]
        asyncio.get_running_loop().remove_reader(member.door.fileno())
        member.door.close()

    def _sweep(self, name: str) -> None:
        self._state.remove(f"{name}.sock", f"{name}.log")
        shutil.rmtree(launch.folder_of(self._settings, name), ignore_errors=True)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _SYNC_SECONDS)
            self._changed.clear()
            self._children = [child for child in self._children if child.poll() is None]
            self.refresh_tokens()
            try:
                await (self.sync() if self._newest else self._promote(None))
            except RollboxError as error:
                log("engine failed", "error", cause=str(error))

    def refresh_tokens(self) -> None:
        try:
            if self._keyring.refresh():
                log("tokens read", names=sorted(self._keyring.by_name))
                self._changed.set()
        except RollboxError as error:
            log("tokens unchanged", "error", cause=str(error))

    async def sync(self) -> None:
        if self._newest:
            await self._sync(self._newest)

    async def _sync(self, newest: _Member) -> None:
        async with self._syncing:
            older = [each for each in self._members.values() if each is not newest]
            for member in [*older, newest]:
                elsewhere = defaultdict[str, Load](Load)
                for other in filter(lambda each: each is not member, self._members.values()):
                    for tenant, load in other.loads.items():
                        elsewhere[tenant].add(load)
                names = [each.name for each in older if each.name in self._members]
                tokens = [*self._keyring.by_name.values()]
                orders = Orders(tokens, member is not newest, self.draining, names, dict(elsewhere))
                with contextlib.suppress(RollboxError, TimeoutError):
                    report: Report = await asyncio.wait_for(
                        member.link.call("sync", Report, orders), _ANSWER_SECONDS
                    )
                    member.loads = report.loads
                    for line in report.logs:
                        logs.sink(line)

    async def _of_each(self, method: str, kind: Any, *arguments: object) -> list[Any]:
        answers = []
        for member in list(self._members.values()):
            with contextlib.suppress(RollboxError):  # It has just ended, or is too old for this.
                answers.append(await member.link.call(method, kind, *arguments))
        return answers

    async def ask(self, method: str, kind: Any) -> list[Any]:
        """What each `Engine` returns from its method of that name, the newest last."""
        return await self._of_each("ask", kind, method)

    async def owner_of(self, sandbox: str) -> str | None:
        return next(filter(None, await self._of_each("owner", str | None, sandbox)), None)

    async def end_all(self, cause: str) -> None:
        await self._of_each("end_all", None, cause)
        await self.sync()

    def member(self, name: str) -> Entrance:
        """The engine of that name, or with none the newest."""
        return self._member(name)

    def _member(self, name: str) -> _Member:
        if member := self._members.get(name) if name else self._newest:
            return member
        if name:
            raise Moved("the sandbox was lost: the host's engine process has ended")
        raise ConnectionError("the host's engine process is starting")

    async def dial(self, token: Token, name: str, channel: Channel) -> None:
        await self._member(name).dial(self._keyring.by_name.get(token.name, token), "server", channel)

    def driver(self, token: Token) -> ServedDriver:
        return ServedDriver(functools.partial(self.dial, token), _ANSWER_SECONDS)

    async def close(self) -> None:
        """An engine that has no sandbox ends now, and is waited for. The others live on."""
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self.sync()
        for member in list(self._members.values()):
            await member.link.close()
            if member.name in self._members:
                self._let_go(member)
            if member.process and not member.loads:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(functools.partial(member.process.wait, _EXIT_SECONDS))
