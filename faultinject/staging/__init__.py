"""Readies a scenario for real ranks: shrinks it to this machine, and writes out each rank's part.

May import `supervisor` and all below it, and `scenarios`.
"""
