"""The parts of optimal_control.py."""
