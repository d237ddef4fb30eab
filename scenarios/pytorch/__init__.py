"""What PyTorch, NCCL and the launchers do, stated once for both engines.

`versions` is what differs between releases, `variables` how torch reads its environment, `backends`
what a backend string gives a group, `nccl` what ProcessGroupNCCL makes of release and variables,
`algorithms` and `trees` which links a call takes, `launchers` what a launcher does when a rank
fails, and `restarts` what torchrun's next attempt finds. All of it resolves to plain values: the
simulator reads them here, and an agent is handed them.

May import `scenarios.errors` and the standard library.
"""
