"""What a diagnosis tells its reader: the `summary` of the failure, its `hosts`, and `remedies`.

May import `reconstruction` and all below it, but not `blame`.
"""
