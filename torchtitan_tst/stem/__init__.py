"""STEM in plain PyTorch: the feed-forward, its tables, their exchange between ranks and their optimizer."""
