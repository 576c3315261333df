"""Elementary functions on float32 and float64 vectors, with no calls to a C library."""
