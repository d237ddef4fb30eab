"""What a review or a picture asks of the model beyond a Run: waits, odds, probes and spans.

Each plays a job under a `Watcher` of its own. May import all the rest, but for `entry.py`.
"""
