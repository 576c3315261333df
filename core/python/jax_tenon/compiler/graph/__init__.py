"""The graph IR: typed array operations in SSA form, with a builder, a rewriter, a printer and a verifier."""
