"""What the agent knows of its rank: who it is, its groups, calls and errors, and what faults did.

Each part keeps one of these, and writes what the supervisor needs of it to the rank's record.
May import `protocol`, and never torch.
"""
