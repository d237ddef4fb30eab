"""ProcessGroupGloo. May import the files of `c10d`, but for `distributed.py`."""
