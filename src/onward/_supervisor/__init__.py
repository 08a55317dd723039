"""The supervisor of one engine: start, watch, take evidence, kill, clean up."""
