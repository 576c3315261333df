"""Source text for a compiler that a backend brings: LLVM IR for any target, or C11."""
