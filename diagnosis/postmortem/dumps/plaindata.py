"""Reads the plain data in a pickle, with no means of importing or calling anything.

`pickle.Unpickler` is not used even with `find_class` shut: a few bytes can still make it allocate
gigabytes for its memo, or overflow the C stack while hashing a nested key.
"""

import pickletools
from typing import Any

_VALUES = frozenset(
    [
        "BININT",
        "BININT1",
        "BININT2",
        "LONG1",
        "BINFLOAT",
        "BINUNICODE",
        "SHORT_BINUNICODE",
        "BINUNICODE8",
        "BINSTRING",
        "SHORT_BINSTRING",
        "BINBYTES",
        "SHORT_BINBYTES",
    ]
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def loads(data: bytes) -> object:
    """Raises ValueError unless it is all numbers, strings, lists, tuples and dictionaries."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}

    def taken(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    try:
        for opcode, argument, _ in pickletools.genops(data):
            name = opcode.name
            if name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name in _VALUES:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name == "MARK":
                marks.append(len(stack))
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in ("EMPTY_LIST", "EMPTY_DICT"):
                stack.append([] if name == "EMPTY_LIST" else {})
            elif name in _TUPLES or name == "TUPLE":
                stack.append(tuple(taken(-_TUPLES[name] if name in _TUPLES else marks.pop())))
            elif name in ("APPEND", "APPENDS"):
                items = taken(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            elif name in ("SETITEM", "SETITEMS"):
                items = taken(-2 if name == "SETITEM" else marks.pop())
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise ValueError("it has a key that is no string or number")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            elif name not in ("PROTO", "FRAME", "STOP"):
                raise ValueError(f"it holds more than plain data ({name}), so it was not loaded")
        return stack.pop()
    except (LookupError, AttributeError, OverflowError):
        raise ValueError("it is damaged") from None
