"""The GPU target: `planning` gives each kernel a frozen schedule, and the kernels emit LLVM IR from it."""
