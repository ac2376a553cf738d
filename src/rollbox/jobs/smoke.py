"""Whether this worker can run a job at all. It finds out on no job of the queue's."""

import asyncio
import os

from rollbox.errors import Busy, Fault, RollboxError, Unsupported
from rollbox.jobs.execution import OUT, copy_out, sandbox_options
from rollbox.jobs.packing import Room
from rollbox.jobs.records import Job, Spec
from rollbox.jobs.scratch import Spool
from rollbox.jobs.site import Site, log
from rollbox.spec import HostInfo

_SECONDS = 600
_WRITE = 'mkdir -p "$OUT" && echo ok > "$OUT/smoke"'


async def smoke_test(site: Site, info: HostInfo, need: Room) -> str:
    """What is wrong, or nothing. Raises `Busy` if the machine has no room to find out."""
    if "container" not in info.capabilities:
        return "; ".join(map(str, info.problems)) or "this machine can start no sandbox"
    if info.gpus and all(gpu.quarantine for gpu in info.gpus):
        return f"every GPU is quarantined: {info.gpus[0].quarantine}"
    if site.options.smoke_test and info.gpus and not _has_free_gpu(info):
        raise Busy("every GPU is in use")
    try:
        spool = site.scratch.new()
    except OSError as error:
        return f"cannot write in {site.scratch.path}: {error.strerror}"
    try:
        try:
            await _try(site, info, need, spool)
        except Unsupported as error:
            if not site.can_mount:
                raise
            site.can_mount = False
            await _try(site, info, need, spool)
            log.warning(
                "$OUT is copied out of each sandbox, and counts towards its memory or disk: %s", error
            )
        if site.role:
            await site.patiently(
                site.role.credentials, Job(id="smoke-test", name="", submitted=0, spec=Spec())
            )
    except Busy:
        raise
    except (RollboxError, OSError) as error:
        return str(error)
    finally:
        await asyncio.to_thread(spool.remove)
    return ""


def _has_free_gpu(info: HostInfo) -> bool:
    return any(not (gpu.taken or gpu.shares or gpu.quarantine) for gpu in info.gpus)


async def _try(site: Site, info: HostInfo, need: Room, spool: Spool) -> None:
    options = sandbox_options(site, spool, {})
    # It reserves no core, and takes a GPU only if one is free, so as not to wait behind a job.
    options.update({"memory": need.memory, "gpus": int(_has_free_gpu(info))})
    async with site.host.sandbox(**options) as box:
        for command in filter(None, (_WRITE, site.options.smoke_test)):
            result = await box.exec(command, cwd=site.options.workdir, timeout=_SECONDS)
            if result.exit_code:
                said = (result.stdout + result.stderr).decode(errors="replace").strip()[-1000:]
                how = f"exit code {result.exit_code}" if result.status == "exited" else result.status
                raise Fault(f"`{command}` ended with {how}{': ' * bool(said)}{said}")
        if not site.can_mount:
            await copy_out(box, OUT, spool.out)
    if not os.path.isfile(f"{spool.out}/smoke"):
        raise Fault(f"what a sandbox wrote to $OUT did not reach {spool.out}")
