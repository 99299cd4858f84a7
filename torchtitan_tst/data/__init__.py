"""Token shards, reading order and tokenizing, in plain NumPy and PyTorch."""
