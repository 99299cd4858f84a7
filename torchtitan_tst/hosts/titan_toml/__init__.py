"""TorchTitan 0.2.2, the last release with TOML configs and train specs."""
