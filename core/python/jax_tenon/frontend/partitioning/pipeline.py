"""Runs Shardy's passes."""

from __future__ import annotations

from typing import Any

from jax_tenon.frontend.meshes import Meshes
from jax_tenon.frontend.parse import run_passes
from jax_tenon.frontend.partitioning.reported import serialised
from jax_tenon.frontend.reader import ModuleReader
from jax_tenon.program import Spread


def _run(module: Any, *passes: str) -> None:
    run_passes(module, passes, "the program cannot be partitioned")


def partition(module: Any) -> Spread:
    """Changes the module into the program of one device."""
    reader = ModuleReader(module)
    _run(module, "sdy-propagation-pipeline")
    main, meshes = ModuleReader(module).functions["main"], Meshes(module)
    type = main.attributes["function_type"].value
    reported = []
    for key, count in (("arg_attrs", len(type.inputs)), ("res_attrs", len(type.results))):
        listed = list(main.attributes[key]) if key in main.attributes else [{}] * count
        shardings = (meshes.sharding(x["sdy.sharding"]) if "sdy.sharding" in x else None for x in listed)
        reported.append(tuple(map(serialised, shardings)))
    _run(
        module,
        "func.func(sdy-insert-explicit-reshards{enable-full-version=true}, sdy-reshard-to-collectives)",
        "sdy-convert-global-to-local",
    )
    return Spread(reader.replicas, reader.partitions, *reported)
