"""Flight Recorder dumps: `loading` reads one rank's, and `comparison` lays them side by side.

May import postmortem's `sources`, `operations` and `result`, the rest of `diagnosis`, and
`scenarios`. It knows nothing of logs.
"""
