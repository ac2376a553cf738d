"""Reads and writes the small files that describe devices."""

import contextlib
import os
from pathlib import Path

from rollbox.machine.attachment import Bind

_LARGEST = 16 << 20


def attribute(*path: str | Path) -> str:
    """Of sysfs or procfs. One that cannot be read is empty."""
    with contextlib.suppress(OSError):
        return Path(*path).read_text(errors="replace").strip()
    return ""


def source_of(root: str, path: str) -> str:
    return os.path.realpath(os.path.join(root, path.lstrip("/")))


def present(root: str, *paths: str) -> list[Bind]:
    return [Bind(source, path) for path in paths if os.path.exists(source := source_of(root, path))]


def read_text(path: str | Path) -> str:
    """Raises OSError or ValueError."""
    with open(path, "rb") as file:
        data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise ValueError(f"it is over the limit of {_LARGEST >> 20} MiB")
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def replace(path: str, content: bytes) -> None:
    """A reader sees the old file or the new."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = Path(f"{path}.{os.urandom(4).hex()}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
