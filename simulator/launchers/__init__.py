"""What stands outside the ranks, and cleans up after them or does not.

`Launcher` plays any row of `scenarios.pytorch.launchers`; torchrun's agents and the scheduler have
files of their own. May import `time`, `cluster`, `processes` and `c10d`.
"""
