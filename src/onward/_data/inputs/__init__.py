"""Files to requests: formats, row shapes and templates."""
