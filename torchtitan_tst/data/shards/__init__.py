"""Token files: their formats, their manifest, and many of them read as one sequence."""
