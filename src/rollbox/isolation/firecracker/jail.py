"""One Firecracker process in its jail: a uid, a cgroup, and PID, mount and network namespaces of its own.

The jail is a tmpfs that only that mount namespace has, so it goes with the process, however that ends.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import struct
from collections.abc import AsyncIterator, Mapping
from typing import Any

from msgspec import Struct

from rollbox.errors import Fault
from rollbox.guest import wire
from rollbox.guest.binaries import agent_path
from rollbox.isolation import plan as steps
from rollbox.isolation.firecracker import api, config, tap
from rollbox.isolation.firecracker.console import Console
from rollbox.isolation.keeper import Death, Keeper, packet_pair
from rollbox.isolation.plan import Plan
from rollbox.machine.cgroups import Cgroups, Group, Limits
from rollbox.machine.ids import IDS
from rollbox.machine.microvm_programs import Programs
from rollbox.spec import MIB, Placement

_API = "/api.sock"
_NO_SYMLINKS = 0x100
_VMM_TASKS = 16


class Stalled(Fault):
    """A microVM ended, or ran out of time, while the host waited for it."""


class Seat(Struct, frozen=True):
    """Where a microVM runs, and how much of that it may use."""

    placement: Placement
    exclusive: bool
    node: int | None
    """None on a machine with one node."""
    cpus: float


class Warden:
    """Starts jails. Their parent is PID 1 of a namespace above them, so whatever ends it ends them."""

    def __init__(
        self, keeper: Keeper, cgroups: Cgroups, programs: Programs, first_id: int, folder: str
    ) -> None:
        self.cgroups = cgroups
        self.programs = programs
        self.first_id = first_id
        self.folder = folder
        # From the top of the engine's range, below nobody, since containers count theirs from the bottom.
        self._new_ids = itertools.count(first_id + IDS - 3, -1)
        self.free_ids: list[int] = []
        self._numbers = itertools.count()
        self.outer = keeper
        self._closed = False
        self._keeper = self._start_keeper()

    def _start_keeper(self) -> Keeper:
        plan = Plan()
        plan.unshare(steps.NEW_MOUNT)
        plan.set_mount("/", 0)
        null = plan.open(os.devnull, os.O_RDWR)
        plan.exec(agent_path(), ["rollbox-agent", "keeper", "/sys", "0"], {}, [null, null, null, 0], report=3)
        control, theirs = packet_pair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(control)
            self.outer.spawn(bytes(plan), [theirs.fileno()], steps.NEW_PID)
            undo.pop_all()
        return Keeper(control)

    def keeper(self) -> Keeper:
        """One that was killed took its microVMs along, and later ones get another."""
        if self._keeper.failure and not self._closed:
            self._keeper = self._start_keeper()
        return self._keeper

    def close(self) -> None:
        self._closed = True
        self._keeper.close()

    def new_folder(self, kind: str) -> str:
        os.mkdir(path := f"{self.folder}/{kind}{next(self._numbers)}")
        os.chmod(path, 0o755)
        return path

    def _group(self, machine: config.Hardware, seat: Seat) -> Group:
        cpus = (*seat.placement.cpus, *seat.placement.vmm_cpus)
        fence = self.cgroups.fence(cpus if seat.exclusive else seat.placement.node, set(cpus), seat.node)
        pinned = seat.exclusive and seat.cpus == len(seat.placement.cpus)
        quota = None if pinned else config.cpu_quota(seat.cpus)
        return self.cgroups.new_group(
            Limits(config.vmm_memory(machine), quota, machine.vcpus + _VMM_TASKS), fence
        )

    async def start(self, machine: config.Hardware, seat: Seat, shown: Mapping[str, str], out: str) -> "Jail":
        """`shown` are the files that it may read, by their paths in the jail, and `out` its writable folder."""
        with contextlib.ExitStack() as passed, contextlib.ExitStack() as undo:
            uid = self.free_ids.pop() if self.free_ids else next(self._new_ids)
            undo.callback(self.free_ids.append, uid)
            for name in ("", *os.listdir(out)):
                os.chown(f"{out}/{name}", uid, uid, follow_symlinks=False)
            passed.callback(os.close, network := await tap.make_namespace(self.outer, self.first_id, uid))
            group = self._group(machine, seat)
            undo.callback(self.cgroups.release, group, whole=False)
            undo.callback((console := Console()).close)
            passed.callback(os.close, console.writer)
            report, theirs = packet_pair()
            undo.enter_context(report)
            passed.enter_context(theirs)
            plan, cleanup = self._plan(group, seat, shown, out, uid), Plan()
            for member in group.members:
                if member.disposable:
                    cleanup.rmdir(f"{member.root}/{member.name}", at=steps.CWD)
            fds = [theirs.fileno(), console.writer, network]
            number, death = self.keeper().spawn(bytes(plan), fds, steps.NEW_PID, bytes(cleanup))
            undo.pop_all()
            return Jail(self, number, death, group, uid, console, report, os.fstat(network).st_ino)

    def _plan(self, group: Group, seat: Seat, shown: Mapping[str, str], out: str, uid: int) -> Plan:
        """Slots: the report, the console and the network namespace."""
        plan, programs, base = Plan(), self.programs, self.folder
        for member in group.members:
            path = f"{member.root}/{member.name}"
            if member.create:
                plan.mkdir(path)
            for file, value, optional in member.settings:
                plan.write(f"{path}/{file}", value, optional=optional)
            plan.write(f"{path}/{self.cgroups.join_file}", "0")
        if "cpuset" not in self.cgroups.dirs:
            plan.cpus(wire.bit_mask((*seat.placement.cpus, *seat.placement.vmm_cpus)), 0)
        # When the host runs out of memory, a microVM goes before the engine or the trainer.
        plan.write("/proc/self/oom_score_adj", "1000")
        plan.setns(2, steps.NEW_NET)
        plan.unshare(steps.NEW_MOUNT)
        trees = {inside: plan.clone_tree(source) for inside, source in {**shown, config.OUT: out}.items()}
        # With no links followed, a hostile Firecracker cannot lead the host to another socket.
        # On arm64 the jailer also copies some thirty files of /sys, each of which takes a page.
        size = os.path.getsize(programs.firecracker) + 4 * MIB
        plan.mount(base, "tmpfs", steps.NO_SUID | _NO_SYMLINKS, f"mode=755,size={size},nr_inodes=256")
        root = base
        for name in (os.path.basename(programs.firecracker), "vm", "root"):
            plan.mkdir(root := f"{root}/{name}")
        for inside, tree in trees.items():
            (plan.mkdir if inside in (config.SNAPSHOT, config.OUT) else plan.create)(root + inside)
            plan.attach(tree, root + inside)
            writable = steps.NO_SUID | steps.NO_DEV | steps.NO_EXEC
            plan.set_mount(root + inside, writable if inside == config.OUT else writable | steps.READ_ONLY)
        plan.send(plan.open(root, os.O_PATH))
        null = plan.open(os.devnull, os.O_RDONLY)
        arguments = ["jailer", "--id", "vm", "--exec-file", programs.firecracker, "--chroot-base-dir", base]
        arguments += ["--uid", str(uid), "--gid", str(uid), "--", "--api-sock", _API, "--level", "Warning"]
        plan.exec(programs.jailer, arguments, {}, [null, 1, 1, 0], report=3)
        return plan


class Jail:
    def __init__(
        self, warden: Warden, number: int, death: asyncio.Future[Death], group: Group, uid: int,
        console: Console, report: socket.socket, network: int,
    ) -> None:  # fmt: skip
        self.death = death
        self.group = group
        self.uid = uid
        self.console = console
        self.pid = 0
        self.leased = False
        self._warden = warden
        self._keeper = warden.keeper()
        self._number = number
        self._report = report
        self._network = network
        self._root = -1
        self._waits: set[asyncio.Timeout] = set()
        death.add_done_callback(self._bury)

    def _bury(self, _: object) -> None:
        self.console.close()
        if self._root >= 0:
            os.close(self._root)
            self._root = -1
        self._warden.cgroups.release(
            self.group, bool(self.pid) and self.death.result().wait_status is not None
        )
        self._warden.free_ids.append(self.uid)
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    def kill(self) -> None:
        self._keeper.kill(self._number)

    def lease(self, seconds: float | None) -> None:
        self.leased = bool(seconds)
        self._keeper.lease(self._number, seconds)

    async def end(self) -> None:
        self.kill()
        self._report.close()
        await asyncio.shield(self.death)

    def path(self, inside: str) -> str:
        if self._root < 0:
            raise ConnectionResetError("Firecracker has ended")
        return f"/proc/self/fd/{self._root}{inside}"

    @contextlib.asynccontextmanager
    async def within(self, seconds: float | None, doing: str) -> AsyncIterator[None]:
        """Raises `Stalled` if time runs out, Firecracker ends or the guest hangs up."""
        try:
            async with asyncio.timeout(0 if self.death.done() else seconds) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except (TimeoutError, ConnectionError) as error:
            if isinstance(error, ConnectionError):
                # Its sockets close just before it has gone, and its last words say why.
                await asyncio.wait([self.death], timeout=1)
            if self.death.done():
                cause = "ended"
            else:
                cause = f"took over {seconds:g} s" if isinstance(error, TimeoutError) else "hung up"
            words = self.console.tail() or "nothing"
            raise Stalled(f"the microVM {cause} while it was to {doing} (its console: {words})") from None

    async def open(self) -> None:
        """Waits for the API. Firecracker gives no sign of that, so it is tried ever less often."""
        with self._report:
            [self._root] = await tap.receive_fds(self._report, 1)
            await tap.receive_fds(self._report, 0)
        loop = asyncio.get_running_loop()
        started = loop.time()
        while not self.pid:
            try:
                with api.dial(self.path(_API)) as connection:
                    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    self.pid = struct.unpack("3i", peer)[0]
            except (FileNotFoundError, ConnectionRefusedError):
                await asyncio.sleep(min((loop.time() - started) / 16, 0.1))

    async def call(self, path: str, body: dict[str, Any] | None, method: str = "PUT") -> bytes:
        with api.dial(self.path(_API)) as connection:
            return await api.call(connection, method, path, body)

    async def open_port(self, port: int, first: bytes = b"") -> socket.socket:
        return await api.open_port(self.path(config.VSOCK), port, first)

    def open_network_namespace(self) -> int:
        """Checked, since the pid may be another process's by now."""
        fd = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY | os.O_CLOEXEC)
        if os.fstat(fd).st_ino != self._network:
            os.close(fd)
            raise Fault("the microVM has ended")
        return fd

    def pin(self, placement: Placement) -> None:
        """Each vCPU gets one of the placement's CPUs, and every other thread those of the VMM."""
        for thread in os.listdir(f"/proc/{self.pid}/task"):
            with open(f"/proc/{self.pid}/task/{thread}/comm") as file:
                kind, _, index = file.read().strip().partition(" ")
            cpus = [placement.cpus[int(index)]] if kind == "fc_vcpu" else placement.vmm_cpus or placement.cpus
            os.sched_setaffinity(int(thread), cpus)
