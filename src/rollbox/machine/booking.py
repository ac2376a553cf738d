"""How much of an accelerator is spoken for, as the ledger records it."""

from msgspec import Struct


class Booking(Struct, frozen=True, omit_defaults=True):
    """What one sandbox has of a device, or the sum for many: so its size does not grow with their number."""

    whole: int = 0
    shares: int = 0
    mib: int = 0
    cores: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.whole or self.shares or self.cores)

    def __add__(self, other: "Booking") -> "Booking":
        return Booking(
            self.whole + other.whole,
            self.shares + other.shares,
            self.mib + other.mib,
            self.cores + other.cores,
        )

    def __sub__(self, other: "Booking") -> "Booking":
        cores = tuple(core for core in self.cores if core not in other.cores)
        return Booking(self.whole - other.whole, self.shares - other.shares, self.mib - other.mib, cores)
