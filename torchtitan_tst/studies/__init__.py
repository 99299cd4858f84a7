"""Sweeps of runs, and fair comparisons between them."""
