"""A sandbox under an OCI runtime, beside that runtime by itself."""

import itertools
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import rollbox
from benchmarks.measure import Row, Unavailable, duration, interleave, repeated
from benchmarks.peers import need
from benchmarks.starts import cycle


def _bare_run(folder: Path, runtime: str, *flags: str) -> Callable[[], object]:
    """The config that `runc spec` writes, on a read-only root that is already there. So it does less."""
    (root := folder / runtime / "rootfs").mkdir(parents=True)
    subprocess.run([need("runc"), "spec"], cwd=root.parent, check=True)
    config = json.loads((root.parent / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": ["/bin/true"]}
    for path in filter(os.path.exists, ("/usr", "/bin", "/lib", "/lib64")):
        if os.path.islink(path):
            (root / path[1:]).symlink_to(os.readlink(path))
        else:
            (root / path[1:]).mkdir()
            config["mounts"].append(
                {"destination": path, "type": "bind", "source": path, "options": ["rbind", "ro"]}
            )
    (root.parent / "config.json").write_text(json.dumps(config))
    command = [
        need(runtime),
        "--root",
        str(root.parent / "state"),
        *flags,
        "run",
        "--bundle",
        str(root.parent),
    ]
    names = (f"rollbox-bench-{os.getpid()}-{number}" for number in itertools.count())
    return lambda: subprocess.run(
        [*command, next(names)], stdin=subprocess.DEVNULL, capture_output=True, check=True
    )


def _compare(
    folder: Path, runtime: str, flags: tuple[str, ...], block: int, most: float | None
) -> Iterator[Row]:
    if os.geteuid():
        raise Unavailable(f"`{runtime} run` needs root")
    peer = _bare_run(folder, runtime, *flags)
    with rollbox.connect(settings={"isolation": runtime, "pool": 0}) as host:
        cycle(host)
        took = interleave({"ours": repeated(lambda: cycle(host), block), "peer": repeated(peer, block)}, 10)
    work, beside = f"Create under `{runtime}` with no pool, run `true`, close", f"`{runtime} run`"
    ratio = took["ours"] / took["peer"]
    yield Row(work, duration(took["ours"]), f"{beside} {duration(took['peer'])}", ratio, most=most)


def runc(folder: Path) -> Iterator[Row]:
    return _compare(folder, "runc", (), 20, most=1.2)


def runsc(folder: Path) -> Iterator[Row]:
    return _compare(folder, "runsc", ("--network=none", "--ignore-cgroups"), 3, most=None)
