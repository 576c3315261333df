"""The parts of on_cluster.py."""
