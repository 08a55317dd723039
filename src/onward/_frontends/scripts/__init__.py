"""What the drop-ins are built from. Nothing here is promised to users."""
