"""Which waiting job a worker takes next. Nothing here reads or writes."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

from msgspec import Struct

from rollbox.jobs.markers import Ask, Marker
from rollbox.spec import MIB, HostInfo

_LEAST_MEMORY = 64 * MIB
_SHARES_PER_GPU = 48


class Room(Struct, frozen=True):
    """A share of a GPU is a fraction. Which device it goes to is the engine's business."""

    cpus: int = 0
    memory: int = 0
    gpus: Fraction = Fraction()

    def __add__(self, other: "Room") -> "Room":
        return Room(self.cpus + other.cpus, self.memory + other.memory, self.gpus + other.gpus)

    def within(self, other: "Room") -> bool:
        return self.cpus <= other.cpus and self.memory <= other.memory and self.gpus <= other.gpus


class Machine(Struct, frozen=True):
    room: Room
    gpu_memory: int = 0
    """Of its largest GPU. 0 where GPUs cannot be shared."""
    share_cost: int = 0
    """What a share takes beyond its size."""

    def need(self, ask: Ask) -> Room | None:
        """None if this machine could never run it."""
        if not ask.gpu_memory:
            gpus = Fraction(bool(self.room.gpus) if ask.gpus is None else ask.gpus)
        elif (booked := ask.gpu_memory + self.share_cost) <= self.gpu_memory:
            gpus = max(Fraction(booked, self.gpu_memory), Fraction(1, _SHARES_PER_GPU))
        else:
            return None
        part = max(Fraction(ask.cpus, self.room.cpus), gpus / self.room.gpus if self.room.gpus else 0)
        # Half of its part, since it is reserved: the rest is for jobs that ask for more, and for other programs.
        usual = max(int(self.room.memory * part / 2) // MIB * MIB, _LEAST_MEMORY)
        need = Room(ask.cpus, ask.memory or usual, gpus)
        return need if need.within(self.room) else None


def machine_of(info: HostInfo, share_cost: int) -> Machine:
    gpus = [gpu for gpu in info.gpus if not gpu.quarantine]
    cpus = min(info.cpus, info.cores) if info.policy.startswith("core") else info.cpus
    # The engine admits a sandbox only while what it reserves is really free.
    memory = int(min(info.memory * 0.9, max(info.memory_available, info.memory * 0.75)))
    shares = [gpu.memory_mib or 0 for gpu in gpus if "gpu-sharing-mps" in info.capabilities]
    return Machine(Room(cpus, memory, Fraction(len(gpus))), max(shares, default=0) * MIB, share_cost)


class Choice(Struct, frozen=True):
    ticket: Marker
    need: Room
    overtakes: bool = False


def _total(choices: Iterable[Choice]) -> Room:
    return sum((choice.need for choice in choices), Room())


def choose(machine: Machine, held: Sequence[Choice], tickets: Iterable[Marker]) -> Choice | None:
    """The first that fits now. It overtakes a larger one only with room that the larger one will never need.

    So the first in line starts, at the latest, when the jobs that were ahead of it have ended.
    """
    used, first = _total(held), None
    ahead = _total(choice for choice in held if choice.overtakes)
    for ticket in tickets:
        if not (need := machine.need(ticket.ask)):
            continue
        if (used + need).within(machine.room) and (not first or (ahead + need + first).within(machine.room)):
            return Choice(ticket, need, overtakes=bool(first))
        first = first or need
    return None
