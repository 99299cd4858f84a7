"""The backbone's optimizers, in plain PyTorch."""
