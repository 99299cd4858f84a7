"""Token-Superposition Training in plain PyTorch: bags, the phase schedule and the fused loss."""
