"""Who caused the first failure in a job's logs.

Each kind of failure has its rules in a file of its own, and `culprits` chooses among them. May
import `reconstruction` and all below it.
"""
