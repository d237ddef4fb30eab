"""Durations, sizes and bandwidths, as people type and read them."""

import math
import re
from datetime import timedelta

from .errors import quoted

MAX_DURATION_S = 366 * 86400.0
MAX_SIZE_BYTES = 2**50

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_SECONDS_IN = {
    name: seconds
    for seconds, names in {
        1e-9: "ns",
        1e-6: "us µs",
        1e-3: "ms msec millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for name in names.split()
}
_BYTES_IN = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_duration(value: object) -> float:
    """Seconds, from `500ms`, `10 min`, `1h30m`, `00:30:00`, `1-12:00`, a timedelta or a number."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    text = _typed(value).lower()
    if re.fullmatch(r"\d+:\d\d", text):
        first, second = (int(part) for part in text.split(":"))
        raise ValueError(
            f"{quoted(value)} could be minutes or hours. "
            f"Write {first}m{second}s or {first}h{second}m."
        )
    if slurms := re.fullmatch(r"(\d+)-(\d\d?)", text):
        raise ValueError(
            f"{quoted(value)} could be a range, or Slurm's days and hours. "
            f"For those, write {int(slurms[1])}d{int(slurms[2])}h."
        )
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", text):
        days, hours, minutes, rest = (float(part or 0) for part in clock.groups())
        seconds = days * 86400 + hours * 3600 + minutes * 60 + rest
    else:
        term = rf"({_NUMBER})\s*([a-zµ]+)\s*"
        terms = re.findall(term, text)
        if not terms or re.sub(term, "", text) or any(unit not in _SECONDS_IN for _, unit in terms):
            raise ValueError(f"{quoted(value)} is not a duration. Try 25m, 90s or 1h30m.")
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in terms)
    if seconds > MAX_DURATION_S:
        raise ValueError(f"{quoted(value)} is longer than a year, which is the limit.")
    return seconds


def parse_size(value: object) -> int:
    """Bytes. `MB` is 10^6; `MiB` and `M` are 2^20."""
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", _typed(value).lower())
    if not match or match[2] not in _BYTES_IN:
        raise ValueError(f"{quoted(value)} is not a size. Try 4KiB, 250MB or 1GiB.")
    size = float(match[1]) * _BYTES_IN[match[2]]
    if size > MAX_SIZE_BYTES:
        raise ValueError(f"{quoted(value)} is more than 1024TiB, which is the limit.")
    return round(size)


def parse_bandwidth(value: object) -> float:
    """Bytes a second, from `25GB/s`, `80Mbit/s`, `100Gbps` or a bare number."""
    text = _typed(value)
    try:
        if bits := re.fullmatch(r"(.*?)(?:(?i:bits?(?:/s)?)|bps|b/s)", text):
            prefix = bits[1].strip()
            rate = parse_size(prefix + "B") / 8
        else:
            rate = float(parse_size(re.sub(r"(?:/s|ps)$", "", text)))
    except ValueError:
        rate = 0.0
    if rate <= 0:
        raise ValueError(f"{quoted(value)} is not a bandwidth. Try 25GB/s or 80Mbit/s.")
    return rate


def format_duration(seconds: float) -> str:
    """`10m`, `1h30m`, `6.5s`: short, rounded for reading, and accepted by `parse_duration`."""
    if math.isinf(seconds):
        return "for ever"
    if 0 < seconds < 0.0009995:
        return f"{seconds * 1e6:.3g}us"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1e3:.3g}ms"
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m"), (whole_seconds, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def format_size(size_bytes: float) -> str:
    """In decimal units where those are exact and binary ones are not, as for a typed `250MB`."""
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6)):
        if size_bytes % scale == 0 and size_bytes % 2**20:
            return f"{size_bytes / scale:.0f}{unit}"
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.4g}{unit}"
    return f"{size_bytes:.0f}B"


def _typed(value: object) -> str:
    """The text of a scalar, or nothing for what can be no quantity."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    text = re.sub(r"(?<=\d)_(?=\d)", "", str(value).strip())
    return text if len(text) <= 64 else ""
