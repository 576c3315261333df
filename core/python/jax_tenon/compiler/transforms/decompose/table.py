"""The table that every decomposition registers in."""

from jax_tenon.compiler.graph.rewrite import RuleTable

DECOMPOSITIONS = RuleTable()
decomposes = DECOMPOSITIONS.on
