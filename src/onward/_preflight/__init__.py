"""Every check before a start."""
