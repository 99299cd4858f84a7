"""TorchTitan's models, reshaped and converted for bags and tables."""
