"""Flight Recorder dumps: `loading` reads one rank's, and `comparison` lays them side by side.

Within their `groups` it looks for calls that differ, and else follows the `waits` to the cause of
the `standstill`. May import postmortem's `sources`, `operations` and `result`, the rest of
`diagnosis`, and `scenarios`. It knows nothing of logs.
"""
