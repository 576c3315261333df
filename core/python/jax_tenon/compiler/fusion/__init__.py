"""From a graph to stages: which values are stored, and which fusion group computes each."""
