"""A whole run in a few minutes, on text that every installation has."""
