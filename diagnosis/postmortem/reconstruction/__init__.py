"""From the messages in logs to the state of the job when it failed.

`failure` orders attempts and errors, `roster` settles who wrote them, and `calls` who was in which
call. An `inquiry` holds all three. May import `logs` and what that may, `causality` and `vote`.
"""
