"""A restart that ends wrongly is traced to the rank, or the handler, that spoilt it."""

import pytest

JOB = """
import sys
from pathlib import Path
import torch
import torch.distributed as dist

out, skipped = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}
saved = torch.load(out / "last.pt") if (out / "last.pt").exists() else {"done": 0}
for name in parts.keys() & saved:
    if dist.get_rank() == 0 or name != skipped:
        parts[name].load_state_dict(saved[name])
for step in range(saved["done"], 5):
    model.zero_grad()
    model(torch.ones(2)).square().backward()
    parts["optimizer"].step()
    if dist.get_rank() == 0:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**states, "done": step + 1}, out / "last.pt")
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("skipped", "lack"),
    [("model", "the weights of another step"), ("optimizer", "an optimizer that had no state")],
)
def test_rank_that_does_not_load_is_named(faultinject, tmp_path, skipped, lack):
    (script := tmp_path / "job.py").write_text(JOB)
    command = ["torchrun", "--standalone", "--nproc-per-node=2", script, "{dir}", skipped]
    with pytest.raises(AssertionError, match=f"Unlike rank 0, rank 1 resumed with {lack}"):
        faultinject.withstand(
            command, "kill ranks=0 optimizer_step=3", same="{dir}/last.pt", rerun=True
        )


SKIPPING = """
import sys
from pathlib import Path
import torch
import torch.distributed as dist

done = Path(sys.argv[1], "done")
dist.init_process_group("gloo")
first, failures = int(done.read_text()) if done.exists() else 0, 0
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
for step in range(first, 4):
    try:
        dist.all_reduce(torch.ones(1))
        optimizer.step()
    except RuntimeError:
        failures += 1
    done.write_text(str(step + 1))
sys.exit(failures)
"""


def test_handler_that_skips_steps_is_blamed_and_not_the_resume(faultinject, tmp_path):
    (script := tmp_path / "job.py").write_text(SKIPPING)
    command = ["torchrun", "--standalone", "--nproc-per-node=1", script, "{dir}"]
    line = SKIPPING.splitlines().index("    except RuntimeError:") + 1
    with pytest.raises(AssertionError, match=f"^false_success at job.py:{line} "):
        faultinject.withstand(command, "error at=all_reduce nth=2", rerun=True)
