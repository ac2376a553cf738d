"""Gives gVisor's own network stack a way out: a veth pair to a namespace that has the usual policy.

runsc reads its namespace's devices once, at its start, and from then on sends whole frames. To the policy it is a
guest, like a microVM.
"""

import contextlib
import errno
import fcntl
import os
import socket
import struct
from ipaddress import IPv4Address

from msgspec import Struct

from rollbox.errors import Unsupported
from rollbox.isolation import plan as steps
from rollbox.isolation.network.addresses import DEVICE, GUEST, GUEST_GATEWAY, GUEST_SUBNET
from rollbox.isolation.nursery import Ground
from rollbox.isolation.plan import Plan

GUEST_DEVICE = "guest0"

_NS_GET_USERNS = 0xB701
# From linux/rtnetlink.h, linux/if_link.h and linux/veth.h.
_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE = 16, 20, 24
_REQUEST, _CREATE = 0x5, 0x600
_NAME, _LINK_INFO, _NAMESPACE, _KIND, _DATA, _PEER = 3, 18, 28, 1, 2, 1
_LOCAL, _GATEWAY = 2, 5
_MAIN_TABLE, _BY_BOOT, _UNICAST = 254, 3, 1
# Fixed, and past those of the devices that a new namespace may be born with.
_LOOPBACK, _INSIDE, _OUTSIDE = 1, 100, 101


class Wire(Struct, frozen=True):
    """A user namespace, and two network namespaces that it owns."""

    user: int
    inner: int
    outer: int


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _link(index: int, *, up: bool = False) -> bytes:
    return struct.pack("BxHiII", socket.AF_UNSPEC, 0, index, up, up)


def _ask(netlink: socket.socket, kind: int, flags: int, body: bytes) -> None:
    """The kernel has answered by the time that the request is sent."""
    netlink.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body)
    if code := -struct.unpack_from("i", netlink.recv(4096), 16)[0]:
        if code == errno.EOPNOTSUPP:
            raise Unsupported("gVisor's network needs veth devices. Fix: modprobe veth")
        raise OSError(code, f"cannot wire the sandbox's network: {os.strerror(code)}")


def _raise_end(netlink: socket.socket, index: int, address: IPv4Address) -> None:
    head = struct.pack("BBBBI", socket.AF_INET, GUEST_SUBNET.prefixlen, 0, 0, index)
    _ask(netlink, _NEW_ADDRESS, _CREATE, head + _attribute(_LOCAL, address.packed))
    for device in (_LOOPBACK, index):
        _ask(netlink, _NEW_LINK, 0, _link(device, up=True))


def _join(inside: socket.socket, outside: socket.socket, outer: int) -> None:
    peer = _link(_OUTSIDE) + _attribute(_NAME, f"{GUEST_DEVICE}\0".encode())
    peer += _attribute(_NAMESPACE, struct.pack("I", outer))
    pair = _attribute(_KIND, b"veth") + _attribute(_DATA, _attribute(_PEER, peer))
    name = _attribute(_NAME, f"{DEVICE}\0".encode())
    _ask(inside, _NEW_LINK, _CREATE, _link(_INSIDE) + name + _attribute(_LINK_INFO, pair))
    _raise_end(outside, _OUTSIDE, GUEST_GATEWAY)
    _raise_end(inside, _INSIDE, GUEST)
    route = struct.pack("BBBBBBBBI", socket.AF_INET, 0, 0, 0, _MAIN_TABLE, _BY_BOOT, 0, _UNICAST, 0)
    _ask(inside, _NEW_ROUTE, _CREATE, route + _attribute(_GATEWAY, GUEST_GATEWAY.packed))


def _send_namespace(plan: Plan) -> Plan:
    plan.write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1", optional=True)
    plan.send(plan.open("/proc/self/ns/net", os.O_RDONLY))
    return plan


async def _netlink(ground: Ground, net: int) -> socket.socket:
    plan = Plan()
    plan.setns(1, steps.NEW_NET)
    plan.send(plan.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE))
    return socket.socket(fileno=await ground.keeper.fetch(plan, [net]))


async def make_wire(ground: Ground, stack: contextlib.ExitStack) -> Wire:
    """`stack` closes its descriptors. The outer namespace leads nowhere until it is given a link."""
    first, second = Plan(), Plan()
    first.user_namespace(ground.first_id, ground.ids.count, steps.NEW_NET)
    stack.callback(os.close, outer := await ground.keeper.fetch(_send_namespace(first)))
    stack.callback(os.close, user := fcntl.ioctl(outer, _NS_GET_USERNS))
    second.setns(1, steps.NEW_USER)
    second.unshare(steps.NEW_NET)
    stack.callback(os.close, inner := await ground.keeper.fetch(_send_namespace(second), [user]))
    with await _netlink(ground, inner) as inside, await _netlink(ground, outer) as outside:
        _join(inside, outside, outer)
    return Wire(user, inner, outer)
