"""One package for each TorchTitan release that we extend. Nothing else imports TorchTitan."""
