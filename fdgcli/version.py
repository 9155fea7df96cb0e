"""Here, and not in the installed metadata, so that a clone runs without an install."""

__version__ = "0.3.0"
