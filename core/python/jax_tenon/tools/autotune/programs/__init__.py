"""Tunes the kernels of whole programs: finds the hottest, searches each alone, and rehearses the winners."""
