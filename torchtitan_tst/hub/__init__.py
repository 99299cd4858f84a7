"""Use a trained model: export it for transformers, score it, serve it, edit it and look inside it."""
