"""From the messages in logs to the state of the job when it failed.

`attempts` parts a restarted job's, and `weighing` settles which messages count, with `raised` for
unknown exceptions and `stalls` for waits that go on. `failure` orders the errors, `roster` settles
who wrote them, and `calls` who was in which call. An `inquiry` holds those three. May import `logs`
and what that may, `causality` and `vote`.
"""
