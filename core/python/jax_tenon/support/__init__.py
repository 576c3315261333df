"""Plumbing: dumps, worker processes and the terminal."""
