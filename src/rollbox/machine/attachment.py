"""What a back end puts into a sandbox so that it can use its accelerators."""

from msgspec import Struct


class Bind(Struct, frozen=True):
    """A file, socket or directory of the machine. A writable one is not idmapped: its mode lets anybody in."""

    source: str
    target: str
    writable: bool = False


class Attachment(Struct, frozen=True, cache_hash=True):
    """Applied in the order of the fields. Targets may lie under /dev and /sys, and may not exist yet."""

    nodes: tuple[Bind, ...] = ()
    """Character devices, each with its target under /dev."""
    covers: tuple[str, ...] = ()
    """Directories that get an empty tmpfs, so that the mount points in them stay out of a checkpoint."""
    binds: tuple[Bind, ...] = ()
    links: tuple[tuple[str, str], ...] = ()
    """A path and what it points to. One that exists is left as it is."""
    env: tuple[tuple[str, str], ...] = ()
    """The engine gives these to every command. A vendor's runtime needs them in the container's config too."""
