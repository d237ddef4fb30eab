"""The fake device: which one is current, its memory, its streams and its random numbers."""
