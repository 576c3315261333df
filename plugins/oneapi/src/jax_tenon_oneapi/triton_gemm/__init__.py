"""Matrix products from Triton, in three stages: candidates.py, compilation.py and selection.py."""
