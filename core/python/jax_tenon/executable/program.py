"""What the compiler hands to the C++ core: code objects, slots of memory, and steps over them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import TypeAlias

import numpy as np

from jax_tenon.support.structs import dataclass


@dataclass(frozen=True)
class ArrayType:
    """A dense array. `element` is a NumPy or ml_dtypes name, or "token".

    Elements narrower than a byte take one byte each, in its low bits. A token takes no bytes.
    """

    element: str
    shape: tuple[int, ...]  # as it lies in memory
    order: tuple[int, ...] = ()  # which of a client's axes each is, unless they are the same


PACK_HEADER_BYTES = 4096


@dataclass(frozen=True)
class PackCache:
    """Memory that the core may pass in a constant's place, and keeps while the sources stay unchanged.

    When it is new, its first byte is 1 and the rest of its header is zero. Concurrent runs share it.
    """

    bytes: int
    sources: tuple[int, ...]  # earlier slots, which no step writes
    is_repeated: bool = False  # whether one run uses it often enough to repay it


@dataclass(frozen=True)
class Slot:
    """A run of device memory. Steps name it by its position in `Program.slots`.

    A slot that is no parameter, output or constant is a temporary. It is live from the first step
    that names it to the last, and through the whole of any loop that it is named both in and out of.
    """

    size: int
    label: str = ""
    constant: bytes | None = None
    packs: PackCache | None = None


@dataclass(frozen=True)
class Parameter:
    """An argument. Steps write to its slot only if it is donated."""

    type: ArrayType
    slot: int
    donated: bool = False
    memory_kind: str = ""


@dataclass(frozen=True)
class Output:
    """A result. Its slot is its own, or a donated parameter's."""

    type: ArrayType
    slot: int
    memory_kind: str = ""


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple[int, ...]
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    label: str = ""
    flops: int = 0
    bytes_accessed: int = 0
    read_only: tuple[int, ...] = ()  # the slots among its arguments that it never writes
    cycles: int = 0  # the compiler's estimate of its cost on one thread, or 0 if there is none

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(slot for slot in self.arguments if slot not in self.read_only)


@dataclass(frozen=True)
class Copy:
    """Copies one slot to another of the same size."""

    source: int
    target: int


@dataclass(frozen=True)
class Repeat:
    """Runs `body` a known number of times, so the host never waits for the device."""

    count: int
    body: tuple[Step, ...]


@dataclass(frozen=True)
class While:
    """Runs `condition`, then `body` and so on, until the byte in `predicate` is zero."""

    condition: tuple[Step, ...]
    predicate: int
    body: tuple[Step, ...]


@dataclass(frozen=True)
class Branch:
    """Runs the branch that the int32 in `selector` names, or the last if it is out of range."""

    selector: int
    branches: tuple[tuple[Step, ...], ...]


# The XLA FFI's kinds of attribute: a string, a scalar, a one-dimensional array, a dictionary.
Attribute: TypeAlias = "bytes | np.generic | np.ndarray | dict[str, Attribute]"


@dataclass(frozen=True)
class CustomCall:
    """Calls an XLA FFI handler, or is a collective. Its slots have the layouts and aliases it needs."""

    target: str
    operands: tuple[tuple[ArrayType, int], ...]
    results: tuple[tuple[ArrayType, int], ...]
    attributes: dict[str, Attribute] = field(default_factory=dict)
    label: str = ""


Step: TypeAlias = "Launch | Copy | Repeat | While | Branch | CustomCall"


@dataclass(frozen=True)
class Spread:
    """The devices that run a program. Each runs the same steps on its own part of every array."""

    replicas: int = 1
    partitions: int = 1
    # Serialised OpShardings, one for each if there are several partitions, and otherwise none.
    parameter_shardings: tuple[bytes, ...] = ()
    output_shardings: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Program:
    name: str
    objects: tuple[bytes, ...]
    slots: tuple[Slot, ...]
    parameters: tuple[Parameter, ...]
    outputs: tuple[Output, ...]
    steps: tuple[Step, ...]
    spread: Spread = Spread()
    # This many of the first steps use no parameter or output, and run only until one run has finished them.
    # The slots that they share with later steps are kept between runs, and those steps only read them.
    setup_steps: int = 0


def inner_steps(step: Step) -> Sequence[Step]:
    """Those directly inside a loop or a branch."""
    if isinstance(step, Repeat):
        return step.body
    if isinstance(step, While):
        return (*step.condition, *step.body)
    return [x for branch in step.branches for x in branch] if isinstance(step, Branch) else ()


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps at any depth, a loop or branch before those inside it. The core numbers them so."""
    for step in steps:
        yield step
        if inner := inner_steps(step):
            yield from walk(inner)
