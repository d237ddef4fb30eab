"""Writes a scenario as people do: a step a line."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hangsim.scenarios import Family, RankSet, format_duration, format_size
from hangsim.scenarios.files.writer import to_yaml
from hangsim.scenarios.steps import OPS

from .folding import FoldedLoop, Item

#: Work that is shorter than this is left out, by the name that it would get: in a loop, or not.
_LEAST_WORK_S = {"step": 0.002, "work": 0.02}


def write(header: Mapping[str, object], program: Sequence[Item | FoldedLoop]) -> str:
    document = {key: value for key, value in header.items() if value}
    if isinstance(groups := header["groups"], Mapping):
        document["groups"] = {name: _group(spec) for name, spec in groups.items()}
    return to_yaml(document | {"program": list(_steps(program, Counter(OPS), "work"))})


def _steps(
    steps: Sequence[Item | FoldedLoop], names: Counter[str], stem: str
) -> Iterator[dict[str, object]]:
    for step in steps:
        if isinstance(step, FoldedLoop):
            body = list(_steps(step.body, names, "step"))
            yield {"op": "loop", "times": step.times, "body": body}
            continue
        shape = step.shape
        if step.work_s >= _LEAST_WORK_S[stem]:
            is_start = shape.op == "init"
            name = _unique("start_up" if is_start else step.function or stem, names)
            # Before its group exists, a step cannot name it.
            group = None if shape.op == "new_group" else shape.group
            work = {"op": "work", "name": name, "takes": format_duration(step.work_s)}
            yield {**work, "group": group, "ranks": _ranks(shape.ranks)}
        if shape.op != "work":
            yield {
                "op": shape.op,
                "group": shape.group,
                "peer" if shape.op in ("send", "recv") else "root": shape.other,
                "size": format_size(step.size_bytes) if step.size_bytes else None,
                "wait": None if shape.wait else False,
                "timeout": shape.timeout_s and format_duration(shape.timeout_s),
                "key": shape.key,
                "ranks": None if shape.op == "new_group" else _ranks(shape.ranks),
            }


def _unique(name: str, names: Counter[str]) -> str:
    """So that `--set NAME.takes=...` and `at=NAME` mean one step."""
    names[name] += 1
    return name if names[name] == 1 else f"{name}_{names[name]}"


def _group(spec: Family | RankSet) -> object:
    if isinstance(spec, Family):
        stride = None if spec.size and spec.stride == 1 else spec.stride
        return {"size": spec.size, "stride": stride}
    # A bare number could be taken for a size.
    return [spec.first] if len(spec) == 1 else str(spec)


def _ranks(ranks: RankSet | None) -> int | str | None:
    if ranks is None:
        return None
    return ranks.first if len(ranks) == 1 else str(ranks)
