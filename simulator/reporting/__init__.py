"""Reads an attempt without changing it: who waits for whom, and what each rank printed.

May import `time`, `cluster`, `processes`, `c10d` and `launchers`.
"""
