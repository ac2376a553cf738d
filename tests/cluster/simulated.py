from msgspec import structs

from rollbox.client.cluster.roster import Node
from rollbox.spec import GIB, HostInfo

_IDLE = HostInfo("0", "container", "shared", 16, 8, 1, 64 * GIB, 60 * GIB, 2, 0, 0, 0, ("container",), ())


def node(name, **info):
    return Node(name, "192.0.2.1", {f"{name:0>8}": 1}, structs.replace(_IDLE, **info))
