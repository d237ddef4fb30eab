"""What the agent does to Python and to Linux: import hooks, name lookups, sockets, /dev/shm.

None of it knows of a rank. May import `protocol`, and never torch.
"""
