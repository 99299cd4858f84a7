"""Text: finding files, reading their documents, and encoding them as tokens."""
