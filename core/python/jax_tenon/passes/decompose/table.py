"""The table that every decomposition registers in."""

from jax_tenon.graph.rewrite import RuleTable

DECOMPOSITIONS = RuleTable()
decomposes = DECOMPOSITIONS.on
