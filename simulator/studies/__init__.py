"""What a review or a picture asks of the model beyond a Run: waits, odds, probes and spans.

The odds start in `odds.py`: `shortening`, `rehearsal` and `segments` lay the job out, `lineage`,
`arrivals` and `laws` integrate its waits, and `patterns`, `replay` and `sampling` sample the rest.

Each study plays a job under a `Watcher` of its own. May import all the rest, but for `entry.py`.
"""
