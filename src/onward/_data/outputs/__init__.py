"""Finished rows to the user's output file."""
