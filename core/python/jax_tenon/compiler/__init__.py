"""StableHLO in, an executable out. `pipeline.py` lists every pass."""
