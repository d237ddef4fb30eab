"""The scenario's program: compiled, run, struck by faults, and cut short where it repeats.

May import `time`, `cluster`, `processes` and `c10d`.
"""
