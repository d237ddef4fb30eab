"""Writes a scenario as people do: a step a line."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from hangsim.scenarios import Family, RankSet, Scenario, format_duration, format_size
from hangsim.scenarios.files.writer import to_yaml
from hangsim.scenarios.steps import OPS
from hangsim.scenarios.units import MAX_DURATION_S

from .folding import FoldedLoop, Item

#: Work that is shorter than this is left out, by the name that it would get: in a loop, or not.
_LEAST_WORK_S = {"step": 0.002, "work": 0.02}


def write(header: Mapping[str, object], program: Sequence[Item | FoldedLoop]) -> str:
    document = {key: value for key, value in header.items() if value}
    if isinstance(groups := header["groups"], Mapping):
        document["groups"] = {name: _group(spec) for name, spec in groups.items()}
    return to_yaml(document | {"program": list(_steps(program, _Names(), "work"))})


def timeout(seconds: float) -> str:
    """A script that wants no timeout gives one of many years, or of none at all."""
    return format_duration(min(seconds, MAX_DURATION_S) if seconds > 0 else MAX_DURATION_S)


class _Names:
    """So that `--set NAME.takes=...` and `at=NAME` mean one step, or all the saves of one kind."""

    def __init__(self) -> None:
        self._counts = Counter([*OPS, *Scenario.model_fields])
        self._saves: dict[Hashable, str] = {}

    def new(self, stem: str) -> str:
        self._counts[stem] += 1
        return stem if self._counts[stem] == 1 else f"{stem}_{self._counts[stem]}"

    def of_save(self, save: Item) -> str:
        kind = (save.caller, save.shape)
        if kind not in self._saves:
            self._saves[kind] = self.new(save.caller or "save")
        return self._saves[kind]


def _steps(
    steps: Sequence[Item | FoldedLoop], names: _Names, stem: str
) -> Iterator[dict[str, object]]:
    for step in steps:
        if isinstance(step, FoldedLoop):
            body = list(_steps(step.body, names, "step"))
            yield {"op": "loop", "times": step.times, "body": body}
            continue
        shape, ranks = step.shape, _ranks(step.shape.ranks)
        if step.work_s >= _LEAST_WORK_S[stem]:
            name = "start_up" if shape.op == "init" else step.function or stem
            # The save itself gets the plain name of the function that saves.
            name = f"before_{name}" if name in (step.caller, "save") else name
            # Before its group exists, a step cannot name it.
            group = None if shape.op == "new_group" else shape.group
            work = {"op": "work", "name": names.new(name), "takes": format_duration(step.work_s)}
            yield {**work, "group": group, "ranks": _ranks(step.workers or shape.ranks)}
        if shape.op == "checkpoint":
            save = {"op": shape.op, "name": names.of_save(step)}
            takes = format_duration(step.takes_s)
            yield {**save, "takes": takes, "async": None if shape.wait else True, "ranks": ranks}
        elif shape.op != "work":
            yield {
                "op": shape.op,
                "group": shape.group,
                "peer" if shape.op in ("send", "recv") else "root": shape.other,
                "size": format_size(step.size_bytes) if step.size_bytes else None,
                "uneven": shape.is_uneven or None,
                "wait": None if shape.wait else False,
                "backend": shape.backend,
                "timeout": None if shape.timeout_s is None else timeout(shape.timeout_s),
                "key": shape.key,
                "ranks": None if shape.op == "new_group" else ranks,
            }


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
