"""The series for accelerators: each one's name, meaning, values and labels."""

from collections.abc import Iterator, Mapping, Sequence

from rollbox.spec import MIB, Gpu, HostInfo


def _id(gpu: Gpu) -> str:
    return gpu.uuid or gpu.pci or f"index {gpu.index}"


def series(info: HostInfo) -> Iterator[tuple[str, str, Mapping[tuple[object, ...], float], Sequence[str]]]:
    facts: Mapping[tuple[object, ...], float]
    facts = {(_id(gpu), gpu.index, gpu.model, gpu.node, gpu.driver): 1 for gpu in info.gpus}
    yield "gpu_info", "The GPUs that the driver shows.", facts, ["gpu", "index", "model", "node", "driver"]
    for name, meaning, field, unit in (
        ("memory_bytes", "Usable memory, where it is known.", "memory_mib", MIB),
        ("memory_reserved_bytes", "How much of it sandboxes have booked.", "reserved_mib", MIB),
        ("memory_used_bytes", "How much of it is in use, by any process.", "used_mib", MIB),
        ("shares", "Sandboxes that have a share of the GPU.", "shares", 1),
        ("taken", "Whether a sandbox has the whole GPU.", "taken", 1),
    ):
        known = [gpu for gpu in info.gpus if getattr(gpu, field) is not None]
        yield f"gpu_{name}", meaning, {(_id(gpu),): getattr(gpu, field) * unit for gpu in known}, ["gpu"]
    cores: dict[tuple[object, ...], float] = {}
    for each in info.neuron:
        cores |= {(each.id, "free"): each.free_cores, (each.id, "taken"): each.cores - each.free_cores}
    yield "neuron_cores", "The cores of each Neuron device.", cores, ["device", "state"]
    lost: dict[tuple[object, ...], float] = {
        (each.device, each.name): 1 for each in info.problems if each.device
    }
    yield "device_lost", "A device that is not offered, or not in full.", lost, ["device", "cause"]
    yield "devices_lost", "How many such devices there are.", {(): len({device for device, _ in lost})}, []
