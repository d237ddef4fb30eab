"""The hardware: nodes and their links, the paths that NCCL lays over them, and what a call costs.

May import `time`.
"""
