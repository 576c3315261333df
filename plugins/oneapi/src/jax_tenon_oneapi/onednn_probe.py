"""Asks the driver, which is what loads oneDNN, whether there is one and what it can do."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import NamedTuple

_OK, _UNIMPLEMENTED, _UNAVAILABLE = 0, 12, 14
_LONGEST_TEXT = 1024


class Installation(NamedTuple):
    found: bool
    usable: bool
    text: str  # the version, or why it cannot be used


class Plan(NamedTuple):
    possible: bool
    scratch_bytes: int
    text: str  # the name of oneDNN's kernel, or why there is none
    temporary: bool  # whether the cause is the machine's state, such as a full or absent GPU


@cache
def _driver() -> ctypes.CDLL:
    from jax_tenon_oneapi import OneapiBackend

    return ctypes.CDLL(str(OneapiBackend().driver_library()))


def _call(function: str, *arguments: object) -> tuple[int, str]:
    text = ctypes.create_string_buffer(_LONGEST_TEXT)
    status = getattr(_driver(), function)(*arguments, text, ctypes.c_size_t(len(text)))
    return status, text.value.decode(errors="replace")


def installation() -> Installation:
    status, text = _call("TenonOneDnnVersion")
    return Installation(status != _UNAVAILABLE, status == _OK, text)


def plan(target: str, descriptor: bytes) -> Plan:
    """What oneDNN would run on a device with that target."""
    scratch_bytes = ctypes.c_uint64()
    size = ctypes.c_size_t(len(descriptor))
    status, text = _call("TenonOneDnnPlan", target.encode(), descriptor, size, ctypes.byref(scratch_bytes))
    return Plan(status == _OK, scratch_bytes.value, text, status not in (_OK, _UNIMPLEMENTED))
