"""The partitioner's pass list: Shardy's passes, with Tenon's corrections between them."""

from __future__ import annotations

import io
from typing import Any

from jaxlib.mlir import ir

from jax_tenon.compiler.frontend.parse import legalised, run_passes
from jax_tenon.compiler.frontend.partitioning import halos, localising, partitioners, splitting, watchers
from jax_tenon.compiler.frontend.partitioning.editing import kind, operations
from jax_tenon.compiler.frontend.partitioning.inlining import inline_calls
from jax_tenon.compiler.frontend.partitioning.placement import Placement
from jax_tenon.compiler.frontend.partitioning.preparation import prepare
from jax_tenon.compiler.frontend.partitioning.reported import serialised
from jax_tenon.compiler.frontend.survey import Survey, check_limits
from jax_tenon.executable.program import Spread

# The passes of `sdy-propagation-pipeline`, less those that would insert unchecked reshards and all-reduces.
_PROPAGATION = (
    "sdy-import-pipeline",
    "sdy-apply-sharding-constraints",
    "sdy-sharding-group-import",
    "sdy-user-priority-propagate",
    "sdy-export-pipeline{avoid-export-for-partitioning=true}",
    "sdy-remove-sharding-groups",
    "func.func(sdy-sharding-constraint-to-reshard, sdy-populate-op-sharding-rules)",
)
_SITE = "tenon.site"
_RESHARDS = "func.func(sdy-insert-explicit-reshards{enable-full-version=true}, sdy-drop-sharding-rules)"
_COLLECTIVES = "func.func(sdy-reshard-to-collectives)"


def _run(module: Any, *passes: str) -> None:
    run_passes(module, passes, "the program cannot be partitioned")


def partition(module: Any, replicas: int, partitions: int) -> tuple[Any, Spread]:
    """The program of one device, and how its parameters and outputs are sharded."""
    check_limits(module)
    module = legalised(module) or module
    with module.context:
        _rewrite_for_shardings(module, partitions)
        _propagate(module, partitions)
        spread = Spread(replicas, partitions, *_signature(module))
        watchers.notify(module)
        rules = splitting.restrict(module)
        _run(module, _RESHARDS)
        splitting.verify(module, rules)
        _run(module, _COLLECTIVES)
        if splitting.avoid_uneven_shards(module):
            _run(module, _COLLECTIVES)
        localising.before_conversion(module, partitions)
        _run(module, "sdy-convert-global-to-local")
        localising.after_conversion(module, partitions)
    return module, spread


def _propagate(module: Any, partitions: int) -> None:
    _run(module, "sdy-lift-inlined-meshes")
    prepare(module, partitions)
    inline_calls(module)
    _run(module, *_PROPAGATION)


def _sites(module: Any) -> list[Any]:
    return [
        x for x in operations(module.operation) if kind(x) == "convolution" or partitioners.partitioner_of(x)
    ]


def _rewrite_for_shardings(module: Any, partitions: int) -> None:
    """Rewrites the ops whose form depends on how they are sharded, which a copy of the module finds out."""
    if not _sites(module):
        return
    inline_calls(module)  # each use of a function may be sharded otherwise
    encoded = io.BytesIO()
    module.operation.write_bytecode(encoded)
    copy = ir.Module.parse(encoded.getvalue())
    for number, op in enumerate(_sites(copy)):
        op = partitioners.make_opaque(op) if kind(op) == "composite" else op
        op.attributes[_SITE] = ir.Attribute.parse(str(number))
    _propagate(copy, partitions)
    placement, sites = Placement(copy), _sites(module)
    found = {
        x.attributes[_SITE].value: x
        for x in operations(Survey(copy).functions["main"])
        if _SITE in x.attributes
    }
    for number, op in found.items():
        shardings = [*map(placement.of, op.operands), *placement.of_results(op)]
        if kind(op) == "convolution":
            halos.exchange_halos(sites[number], shardings[0])
        else:
            partitioners.substitute(module, sites[number], shardings)


def _signature(module: Any) -> list[tuple[bytes, ...]]:
    """The serialised shardings of main's parameters, and those of its results."""
    main, placement = Survey(module).functions["main"], Placement(module)
    type = main.attributes["function_type"].value
    return [
        tuple(serialised(placement.of_signature(main, key, position)) for position in range(len(types)))
        for key, types in (("arg_attrs", type.inputs), ("res_attrs", type.results))
    ]
