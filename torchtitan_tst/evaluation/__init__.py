"""Score a model with lm-eval."""
