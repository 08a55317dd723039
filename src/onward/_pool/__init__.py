"""The engines of one model: requests go in, and outcomes come out."""
