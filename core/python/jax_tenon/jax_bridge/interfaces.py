"""Chooses the one network interface on which a process listens for its peers."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jax_tenon.errors import TenonError

SETTING = "TENON_PEER_INTERFACE"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def choose(coordinator: str) -> tuple[str, bool]:
    """The interface's name, and whether it is the loopback."""
    addresses = list(_addresses())
    wanted = os.environ.get(SETTING) or _address_towards(coordinator)
    for name, address in addresses:
        if wanted in (name, str(address)):
            return name, address.is_loopback
    known = ", ".join(f"{name} ({address})" for name, address in addresses)
    if os.environ.get(SETTING):
        raise TenonError(f"{SETTING} is {wanted!r}, but the interfaces here are {known}")
    raise TenonError(f"the coordinator is reached from {wanted}. Set {SETTING} to one of {known}")


def _address_towards(coordinator: str) -> str:
    host, _, port = coordinator.rpartition(":")
    failure = None
    try:
        places = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
    except OSError as error:
        places, failure = [], error
    for family, kind, _, _, place in places:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(place)  # looks up the route, and sends nothing
                return str(probe.getsockname()[0]).partition("%")[0]
        except OSError as error:
            failure = error
    raise TenonError(f"no route to {coordinator} was found ({failure}). Set {SETTING}")


def _addresses() -> Iterator[tuple[str, _Address]]:
    """Each interface's first IPv4 address, and then all those of IPv6."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", os.fsencode(name)))
                yield name, ipaddress.IPv4Address(answer[20:24])
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            yield name, ipaddress.IPv6Address(bytes.fromhex(digits))
