"""Imports StableHLO into the graph IR. The only package of the compiler that sees MLIR."""
