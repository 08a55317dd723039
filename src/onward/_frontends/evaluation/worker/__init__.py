"""The part that runs in OpenCompass's environment, where Onward is not installed.

So its imports are relative, and what it exchanges with Onward is plain JSON. `../replies.py` has the types.
"""
