"""What to do about a fault. Nothing here has a clock, or does any I/O."""

from onward._pool.recovery.recovery import Recovery

__all__ = ["Recovery"]
