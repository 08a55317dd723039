"""What to do about a fault. Nothing here has a clock, or does any I/O."""
