"""A PyTorchJob manifest: its pods, and what Kubeflow's operator tells each of them."""

import re
import shlex

from hangsim.scenarios import ScenarioError, format_size, parse_size
from hangsim.scenarios.errors import Path
from hangsim.scenarios.files.document import Document

from .configs import item_at, value_at
from .findings import Findings, Value
from .shell import Shell
from .shell.variables import Variable, Variables

_CONTAINERS_SHM = "64MiB"
_REPLICAS = ("spec", "pytorchReplicaSpecs")
_ELASTIC = ("spec", "elasticPolicy")


def read_manifest(document: Document, shell: Shell, findings: Findings) -> None:
    """The container's command goes to `shell`."""
    specs = item_at(document, *_REPLICAS)
    if not (isinstance(specs, dict) and specs):
        place = document.place(_REPLICAS)
        raise ScenarioError(f"{place}: the PyTorchJob has no spec.pytorchReplicaSpecs. Add them.")
    counts = [value_at(document, *_REPLICAS, role, "replicas") for role in specs]
    numbers = [findings.number(each, least=0) if each else 1 for each in counts]
    place = next((each.place for each in counts[::-1] if each), document.place(_REPLICAS))
    if None not in numbers and (pods := sum(filter(None, numbers))):
        findings.state("nodes", pods, Value("", f"replicas of {' and '.join(specs)}", place))
    pod = (*_REPLICAS, list(specs)[-1], "template", "spec")
    names = [value_at(document, *at, "name") for at in _each(document, *pod, "containers")]
    index = next((i for i, each in enumerate(names) if each and each.text == "pytorch"), 0)
    container = (*pod, "containers", index)
    for kind in ("requests", "limits"):
        if gpus := value_at(document, *container, "resources", kind, "nvidia.com/gpu"):
            findings.count("gpus_per_node", gpus if gpus.text != "0" else None)
    findings.timeout(
        "timeouts.job", value_at(document, "spec", "runPolicy", "activeDeadlineSeconds")
    )
    _read_shm(document, pod, container, findings)
    policy = value_at(document, *pod[:-2], "restartPolicy")
    if not policy or policy.text != "Never":
        at = policy.place if policy else document.place(pod[:-2])
        findings.note(at, "Kubernetes restarts a failed pod, which a scenario leaves out.")
    variables = _operators_variables(document, findings)
    variables |= _containers_variables(document, container, shell)
    paths = [*_each(document, *container, "command"), *_each(document, *container, "args")]
    words = [each for path in paths if (each := value_at(document, *path))]
    if not value_at(document, *container, "command", 0):
        findings.note(document.place(container), "the image's own entry point cannot be read.")
    if words:
        line = " ".join(shlex.quote(_substituted(each.text, variables)) for each in words)
        last = int(words[-1].place.rpartition(":")[2]) + words[-1].text.count("\n")
        shell.read(line, document.source, variables, last)


def _operators_variables(document: Document, findings: Findings) -> Variables:
    """It configures torchrun through these."""
    given = {
        "PET_NPROC_PER_NODE": value_at(document, "spec", "nprocPerNode")
        or value_at(document, *_ELASTIC, "nProcPerNode")
        or Value("auto", "", document.place(("spec",))),
        "PET_MAX_RESTARTS": value_at(document, *_ELASTIC, "maxRestarts"),
        "PET_MASTER_PORT": Value("23456", "", document.place(("spec",))),
    }
    if "nodes" in findings:
        place = findings.found["nodes"].origin.partition(" replicas")[0]
        given["PET_NNODES"] = Value(str(findings.get("nodes")), "", place)
    if item_at(document, *_ELASTIC) is not None:
        backend = value_at(document, *_ELASTIC, "rdzvBackend")
        given["PET_RDZV_BACKEND"] = backend or Value("c10d", "", document.place(_ELASTIC))
        entries = _each(document, *_ELASTIC, "rdzvConf")
        pairs = [
            f"{item_at(document, *at, 'key')}={item_at(document, *at, 'value')}" for at in entries
        ]
        if pairs:
            given["PET_RDZV_CONF"] = Value(",".join(pairs), "", document.place(entries[0]))
    return {name: Variable((v.text,), v.place, is_exported=True) for name, v in given.items() if v}


def _containers_variables(document: Document, container: Path, shell: Shell) -> Variables:
    variables: Variables = {}
    for entry in _each(document, *container, "env"):
        if name := value_at(document, *entry, "name"):
            value = value_at(document, *entry, "value")
            elsewhere = shell.doubts.unknown(f"${name.text} comes from the cluster")
            text = _substituted(value.text, variables) if value else elsewhere
            variables[name.text] = Variable((text,), name.place, is_exported=True)
    return variables


def _read_shm(document: Document, pod: Path, container: Path, findings: Findings) -> None:
    mounts = _each(document, *container, "volumeMounts")
    shm = [
        at for at in mounts if str(item_at(document, *at, "mountPath")).rstrip("/") == "/dev/shm"
    ]
    if not shm and str(item_at(document, *pod, "hostIPC")).lower() != "true":
        reason = f"{document.place(container)} mounts no /dev/shm, so it has a container's default"
        findings.guess("cluster.shm", _CONTAINERS_SHM, reason)
    if not shm or not (name := value_at(document, *shm[0], "name")):
        return
    volumes = _each(document, *pod, "volumes")
    volume = next((at for at in volumes if item_at(document, *at, "name") == name.text), None)
    if volume is None:
        findings.note(name.place, "the size of /dev/shm is not resolved: no volume has this name.")
    elif limit := value_at(document, *volume, "emptyDir", "sizeLimit"):
        try:
            # To Kubernetes, G is decimal and Gi binary.
            findings.state("cluster.shm", format_size(parse_size(limit.text + "B")), limit)
        except ValueError:
            findings.unresolved(limit, "it is not a size such as 8Gi")


def _each(document: Document, *path: str | int) -> list[Path]:
    items = item_at(document, *path)
    return [(*path, index) for index in range(len(items))] if isinstance(items, list) else []


def _substituted(text: str, variables: Variables) -> str:
    """Kubernetes replaces `$(NAME)` itself, where it knows the name."""

    def value(reference: re.Match[str]) -> str:
        return variables[reference[1]].text[:1000] if reference[1] in variables else reference[0]

    return re.sub(r"\$\((\w+)\)", value, text)
