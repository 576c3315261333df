"""A small typed IR of array operations, with a builder, a printer and a verifier."""
