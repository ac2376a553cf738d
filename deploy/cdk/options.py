"""The stack's options, from `cdk -c NAME=VALUE`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

PROCESSORS = {"intel": "c7i.metal-24xl", "amd": "c7a.metal-48xl", "graviton": "c7g.metal"}


@dataclass(frozen=True)
class Options:
    name: str
    instance_type: str
    zone: str
    stop_after_hours: int
    volume_gib: int

    @property
    def architecture(self) -> str:
        """As the Packer template names it. A `g` after the generation stands for Graviton."""
        return "arm64" if re.match(r"a1\.|[a-z]+\d+g", self.instance_type) else "x86_64"


def read_options(context: Callable[[str], object]) -> Options:
    def text(name: str, default: str, pattern: str, wanted: str) -> str:
        value = default if context(name) is None else str(context(name))
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"{name} is {value!r}: give {wanted}")
        return value

    def number(name: str, default: int, least: int, most: int) -> int:
        wanted = f"a whole number from {least} to {most}"
        if not least <= (value := int(text(name, str(default), r"\d{1,9}", wanted))) <= most:
            raise ValueError(f"{name} is {value}: give {wanted}")
        return value

    kind = text(
        "instance_type",
        "intel",
        rf"{'|'.join(PROCESSORS)}|(?!mac)[a-z0-9-]+\.metal(-\d+xl)?",
        f"{', '.join(PROCESSORS)}, or a metal type such as m7i.metal-24xl, since microVMs need KVM",
    )
    return Options(
        name=text("name", "RollboxLab", r"[A-Za-z][A-Za-z0-9-]{0,63}", "letters, digits and hyphens"),
        instance_type=PROCESSORS.get(kind, kind),
        zone=text("zone", "", r"([a-z]+(-[a-z]+)+-\d+[a-z])?", "an availability zone such as us-east-1b"),
        stop_after_hours=number("stop_after_hours", 4, 1, 168),
        volume_gib=number("volume_gib", 200, 40, 16384),
    )
