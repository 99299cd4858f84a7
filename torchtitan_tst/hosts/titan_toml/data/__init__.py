"""Our sequences as TorchTitan's batches, and TorchTitan's data sets and loaders as our sequences."""
