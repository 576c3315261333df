"""Graph-to-graph passes. `compiler/pipeline.py` gives their order.

Most passes are tables of rewrite rules. To add a rule, write a function under `@TABLE.on(Op.X)` that
returns the replacement for a value, or None if it does not apply. Begin its docstring with the rewrite,
as in `x * 1  ->  x`. The rules in `simplify/algebra.py` are short examples.
"""
