"""What torch, NCCL, gloo and the launchers print, as data.

`messages` has the formats that the engines write, and `signs` the `phrases` by which a message is
known in a log. Another vendor's or framework's words belong here. May import only `scenarios`.
"""
