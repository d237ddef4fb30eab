"""Virtual time, arrays over ranks, and the state that decides whether a loop can be skipped.

Knows nothing of PyTorch. Imports no other folder of the simulator.
"""
