"""Ways past work that need not be played. With or without them, the Run is the same.

`steady` skips iterations that repeat, and `wavefront` those of a pipeline that runs one way.
`lockstep` crosses random work, and `stretch` a fixed loop inside a random one. `placing` says where
each goes, and `effort` refuses what none can shorten.
"""

from .placing import Shortcuts

__all__ = ["Shortcuts"]
