"""Chooses the one network interface on which a process listens for its peers."""

from __future__ import annotations

import ctypes
import os
import socket

from jax_tenon.api.errors import TenonError

SETTING = "TENON_PEER_INTERFACE"
_LOOPBACK = "127.0.0.1"
_IS_LOOPBACK = 0x8
_IS_UP_AND_RUNNING = 0x1 | 0x40


class _SocketAddress(ctypes.Structure):
    _fields_ = (("family", ctypes.c_ushort), ("port", ctypes.c_ushort), ("address", ctypes.c_ubyte * 4))


class _InterfaceAddress(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("place", ctypes.POINTER(_SocketAddress)),
    )


def choose(coordinator: str) -> tuple[str, bool]:
    """The interface's name, and whether it is the loopback."""
    addresses = _listening_addresses()
    wanted = os.environ.get(SETTING) or _address_towards(coordinator)
    for name, address in addresses.items():
        if wanted in (name, address) or (wanted, address) == ("::1", _LOOPBACK):
            return name, address == _LOOPBACK
    known = ", ".join(f"{name} ({address})" for name, address in addresses.items())
    if os.environ.get(SETTING):
        raise TenonError(f"{SETTING} is {wanted!r}, but MPI can listen only on {known}")
    raise TenonError(
        f"the coordinator is reached from {wanted}, where MPI cannot listen. Set {SETTING} to one of {known}"
    )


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


def _listening_addresses() -> dict[str, str]:
    """For each working interface, the address that libfabric would take: its last of IPv4.

    It cannot be told another, and MPICH ends the process if there is none.
    """
    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise TenonError(f"the network interfaces cannot be listed: {os.strerror(ctypes.get_errno())}")
    addresses = {}
    pointer = first.value
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        is_working = entry.flags & _IS_UP_AND_RUNNING == _IS_UP_AND_RUNNING
        if is_working and entry.place and entry.place[0].family == socket.AF_INET:
            own = socket.inet_ntoa(bytes(entry.place[0].address))
            addresses[os.fsdecode(entry.name)] = _LOOPBACK if entry.flags & _IS_LOOPBACK else own
        pointer = entry.next
    libc.freeifaddrs(first)
    return addresses
