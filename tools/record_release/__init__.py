"""Records what a release promises to keep. `__main__.py` says how to run it."""
