"""Has this request been answered? If not, ask a pool, and keep what comes back."""
