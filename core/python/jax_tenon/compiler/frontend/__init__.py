"""StableHLO in, graph out. The only package of the compiler that sees MLIR."""
