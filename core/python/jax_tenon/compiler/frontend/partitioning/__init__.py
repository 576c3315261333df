"""SPMD partitioning: turns a sharded program into the program of one device, with Shardy's passes."""
