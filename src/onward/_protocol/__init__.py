"""Plain data shared by every package: requests, results, incidents, settings and messages.

Those made for each row hold no cycles, and have `gc=False`: the collector would be a fast job's main cost.
"""
