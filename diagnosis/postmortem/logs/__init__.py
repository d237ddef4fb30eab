"""From a log's bytes to the messages in it, without judging them.

`blocks` picks what is worth reading, `lines` undoes prefixes and damage, `sightings` matches the
catalogue, and `transcript` keeps what was found. May import `diagnosis.catalogue`, `scenarios`,
and postmortem's `operations` and `result`.
"""
