"""Reads the CSV file in which AITER lists a family's assembled kernels, with their tiles and variants."""

from __future__ import annotations

import csv
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jax_tenon.codegen import Declined


@dataclass(frozen=True)
class KernelList:
    folder: str
    name: str
    # The values that Tenon can launch, by column. A missing column counts as 0, and any other must be 0.
    variants: Mapping[str, Collection[int]]


class Binary(NamedTuple):
    rows: int
    columns: int
    path: Path
    kernel: str


def listed_binaries(wanted: KernelList, chip_folder: Path) -> list[Binary] | Declined:
    lists = sorted((chip_folder / wanted.folder).glob("*.csv"))
    # A folder's only list may have any name. Among several, only the name tells the element types.
    if len(lists) > 1:
        lists = [path for path in lists if path.stem == wanted.name]
    if not lists:
        return Declined(f"this AITER has no list {wanted.name}.csv for {chip_folder.name}")
    (path,) = lists
    try:
        with path.open(newline="") as file:
            found = [_binary(row, wanted, path.parent) for row in csv.DictReader(file, restval="")]
    except (OSError, ValueError, KeyError, csv.Error) as error:
        return Declined(f"{path.name} is not a list of kernels that Tenon can read: {error!r}")
    return [binary for binary in found if binary] or Declined(
        f"{path.name} lists no kernel for {chip_folder.name} of a variant that Tenon knows"
    )


def _binary(row: Mapping[str, str], wanted: KernelList, folder: Path) -> Binary | None:
    # The families spell their columns differently: tileM and tile_M.
    cells = {str(column).strip().lower().replace("_", ""): str(cell).strip() for column, cell in row.items()}
    file = cells.pop("knlfile" if "knlfile" in cells else "coname")
    binary = Binary(int(cells.pop("tilem")), int(cells.pop("tilen")), folder / file, cells.pop("knlname"))
    is_known = all(
        cells.get(column, "0") in map(str, wanted.variants.get(column, (0,)))
        for column in {*cells, *wanted.variants}
    )
    return binary if is_known and min(binary.rows, binary.columns) > 0 else None
