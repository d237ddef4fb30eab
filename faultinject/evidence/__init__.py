"""Reads a run directory: what each process did and how it ended, and which calls belong together.

It states facts and blames nobody. May import `protocol`, `scenarios` and `diagnosis`.
"""
