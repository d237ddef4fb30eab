"""Which calls block the host while a collective is stuck? Rank 0 prints the answers as JSON.

Rank 1 joins each collective once the call has returned, or else after TIMEOUT_S.
"""

import contextlib
import copy
import io
import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import LOCAL_RANK, RANK, TIMEOUT

torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl")
store = dist.distributed_c10d._get_default_store()
x, other = torch.zeros(8, device="cuda"), torch.ones(8, device="cuda")
index = torch.arange(2, device="cuda")
host, pinned = torch.ones(8), torch.ones(8).pin_memory()
side = torch.cuda.Stream()


def on_side(call):
    with torch.cuda.stream(side):
        call()


def launch(count):
    for _ in range(count):
        other.add_(0)


def infer():
    with torch.inference_mode():
        F.linear(x.reshape(2, 4), other.reshape(2, 4)).softmax(0).to(torch.float16)


CALLS = [
    "x + 1",
    "x.softmax(0)",
    "x.sum().item()",
    "other.sum().item()",
    "bool(x[0])",
    "x.tolist()",
    "str(x)",
    "x.cpu()",
    "x.to('cpu', non_blocking=True)",
    "pinned.copy_(x, non_blocking=True)",
    "host.copy_(x, non_blocking=True)",
    "host.cuda()",
    "host.cuda(non_blocking=True)",
    "pinned.cuda()",
    "pinned.cuda(non_blocking=True)",
    "other.copy_(x)",
    "x.to('cuda')",
    "host.to('cuda', torch.float16)",
    "x.to('cpu', torch.float16)",
    "x.histc(2, 0, 1)",
    "x.histc(2)",
    "x.max(0)",
    "x.median()",
    "x.cumsum(0)",
    "x.masked_select(x > 0)",
    "x[: index[1]]",
    "x[index[1]]",
    "torch.randperm(4, device='cuda')",
    "torch.isin(x, other)",
    "torch.full([2], x[0], device='cuda')",
    "torch.distributions.Normal(x, 1.0)",
    "torch.nn.utils.get_total_norm([x, other])",
    "F.binary_cross_entropy(x.sigmoid(), other)",
    "f'{x[0]:.2f}'",
    "x.double()",
    "x * torch.tensor(2.0)",
    "torch.tensor([1.0], device='cuda')",
    "torch.tensor([x[0], x[1]])",
    "x.new_tensor([1.0])",
    "torch.zeros(4, device='cuda')",
    "torch.arange(4, device='cuda')",
    "torch.randn_like(x)",
    "x.clone().normal_()",
    "F.dropout(x)",
    "torch.multinomial(x.softmax(0), 1)",
    "x[index]",
    "x[[0, 1]]",
    "x[x > 0]",
    "x.clone().__setitem__(0, 1.0)",
    "x.clone().__setitem__(slice(2), 1.0)",
    "x.clone().__setitem__(x > 0, 1.0)",
    "x.clone().__setitem__(index, other[:2])",
    "x.masked_fill(x > 0, 1.0)",
    "x.masked_fill(x > 0, x.sum())",
    "x.clone().fill_(x.sum())",
    "torch.where(x > 0, x, 0.0)",
    "x.nonzero()",
    "x.unique()",
    "x.topk(2)",
    "x.sort()",
    "x.long().bincount()",
    "x.repeat_interleave(2)",
    "x[:2].repeat_interleave(index)",
    "x[:2].repeat_interleave(index, output_size=1)",
    "F.one_hot(x.long(), 3)",
    "F.one_hot(x.long())",
    "F.cross_entropy(x.view(2, 4), index)",
    "F.embedding(x.long(), other.view(4, 2))",
    "F.scaled_dot_product_attention(*[x.view(1, 1, 2, 4)] * 3)",
    "torch.equal(x, other)",
    "torch.allclose(x, other)",
    "torch.linalg.inv(x[:4].view(2, 2) + torch.eye(2, device='cuda'))",
    "torch._assert_async(x[0] == 0)",
    "copy.deepcopy(x)",
    "torch.save(x, io.BytesIO())",
    "infer()",
    "torch.cuda.current_stream().query()",
    "torch.cuda.current_stream().record_event().query()",
    "torch.cuda.current_stream().record_event().synchronize()",
    "torch.cuda.current_stream().synchronize()",
    "side.synchronize()",
    "on_side(lambda: other.sum().item())",
    "on_side(torch.cuda.synchronize)",
    "torch.accelerator.synchronize()",
    "torch.cuda.memory_allocated()",
    "torch.cuda.mem_get_info()",
    "torch.cuda.get_rng_state()",
    "(torch.empty(1 << 22, device='cuda').shape, torch.cuda.empty_cache())",
    "launch(900)",
    "launch(1200)",
]
names = {**globals(), "copy": copy, "io": io}
blocks = {}
for call in CALLS:
    eval(call, names)  # The first use of a kernel loads it, which waits for the GPU.
    dist.all_reduce(x)
    torch.cuda.synchronize()
    if RANK == 1:
        store.get(f"ready {call}")
        with contextlib.suppress(RuntimeError):
            store.wait([f"returned {call}"], TIMEOUT)
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    if RANK == 0:
        store.set(f"ready {call}", "")
        eval(call, names)
        blocks[call] = work.is_completed()
        store.set(f"returned {call}", "")
    torch.cuda.synchronize()
if RANK == 0:
    print(json.dumps(blocks))
dist.destroy_process_group()
