"""Tunes whole programs: finds the hottest kernels, searches each in isolation, and checks end to end."""
