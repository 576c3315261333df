"""Turns a sharded program into what each device runs. Shardy's passes in jaxlib do the splitting."""
