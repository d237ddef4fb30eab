"""Turns a healthy run of a real job into a scenario.

Each rank's calls become steps (`deeds`), which are put in one order (`interleaving`) and merged
into one program (`merging`). Its repeats are folded into loops (`folding`), and it is written out
for people to read (`writing`). May import `injection` and all that is below it.
"""
