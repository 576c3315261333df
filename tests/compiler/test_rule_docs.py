"""Every rewrite rule shows its rewrite on the first line of its docstring."""

import importlib
import pkgutil

import jax_tenon.compiler
from jax_tenon.compiler.graph.ops import Op


def registered_rules():
    """The functions of every `RuleTable` in the compiler, and of every table that `chain` made."""
    rules = set()
    for module in pkgutil.walk_packages(jax_tenon.compiler.__path__, "jax_tenon.compiler."):
        for table in vars(importlib.import_module(module.name)).values():
            if isinstance(table, dict):
                lists = (x for op, x in table.items() if isinstance(op, Op) and isinstance(x, list))
                rules.update(rule for entries in lists for rule in entries if callable(rule))
    return rules


def test_every_rule_begins_with_its_rewrite():
    rules = registered_rules()
    assert len(rules) > 50
    missing = [rule for rule in rules if "->" not in (rule.__doc__ or "").partition("\n")[0]]
    assert sorted(f"{rule.__module__}.{rule.__name__}" for rule in missing) == []
