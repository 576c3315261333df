"""Rules that make a graph smaller or cheaper and change no result. They run in every graph pass."""

from jax_tenon.compiler.graph.rewrite import chain
from jax_tenon.compiler.transforms.simplify import algebra, empty, reductions, views

SIMPLIFICATIONS = chain(empty.RULES, views.RULES, algebra.RULES, reductions.RULES)
