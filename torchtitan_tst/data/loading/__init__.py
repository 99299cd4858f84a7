"""A run's sequences: sources, mixes, reading order, the loader's state, and held-out data."""
