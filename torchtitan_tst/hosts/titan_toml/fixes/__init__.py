"""Faults and gaps of TorchTitan 0.2.2, one to a file."""
