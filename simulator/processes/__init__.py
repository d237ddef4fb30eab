"""The ranks as processes: where each is, what it prints, how it ends, and who can reach it.

May import `time` and `cluster`.
"""
