"""A file for each command, which `hangsim.cli` registers.

May import the modules of `cli`, and all below it. Every command's file is loaded at start-up, so
each imports its engine only when it runs.
"""
