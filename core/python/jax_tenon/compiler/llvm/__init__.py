"""LLVM IR: a builder with loops and vectors, the math library, and compilation to objects."""
