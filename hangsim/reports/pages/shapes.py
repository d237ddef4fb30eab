"""What the layouts hand to the templates."""

from dataclasses import dataclass

from hangsim.scenarios import RankSet

WIDTH = 1000
_CHARACTER_WIDTH = 6.8


@dataclass(frozen=True)
class SvgShape:
    """A box, a line or a mark. `style` names its CSS class; `hint` shows under the pointer."""

    style: str
    x: float
    y: float
    width: float = 0
    text: str = ""
    hint: str = ""


def short_label(ranks: RankSet) -> str:
    return ranks.label if len(ranks.label) <= 20 else f"{len(ranks):,} ranks"


def fitted(text: str, width: float) -> str:
    """As much of a label as fits, or nothing."""
    room = int(width / _CHARACTER_WIDTH)
    if len(text) <= room:
        return text
    return text[: room - 1] + "…" if room >= 5 else ""
