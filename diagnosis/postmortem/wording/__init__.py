"""What a diagnosis tells its reader: the `summary` of the failure, and `remedies` to try.

May import `reconstruction` and all below it, but not `blame`.
"""
