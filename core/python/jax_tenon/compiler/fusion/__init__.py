"""From a graph to stages: which values are stored, and which loop nest computes each."""
