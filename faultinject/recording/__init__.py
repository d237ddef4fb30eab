"""Turns a healthy run of a real job into a scenario.

The ranks' calls are merged into one program (`merging`), its repeats are folded into loops
(`folding`), and it is written out for people to read (`writing`). May import `injection` and all
that is below it.
"""
