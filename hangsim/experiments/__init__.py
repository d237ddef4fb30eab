"""Questions that are answered by playing scenarios.

`advice` tries changes to a job that failed, `comparison` plays a job on both engines, and
`reproduction` tries `drafts` until one fails as a log did. May import the engines, `diagnosis` and
`scenarios`. Nothing is imported here, so that asking one question loads only its engine.
"""
