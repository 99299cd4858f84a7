"""The owner of a run: its folder, its record, its checkpoints and its lifecycle. It imports no TorchTitan."""
