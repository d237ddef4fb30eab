"""Says how a trial ended, and for a bad end its cause, the user's line and the remedy.

`judging` tells the ends apart. `hangs`, `recoveries` and `results` each explain one kind, as a
`judgement`. `handlers` finds the `except` that took an error.
"""
