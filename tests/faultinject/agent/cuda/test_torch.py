"""What a script may ask of its GPU. Each function runs in a rank, and asserts there."""

import copy
import functools
import io
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


@check
def devices_are_counted_and_chosen():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator().type == "cuda"
    with torch.cuda.device(1):
        assert torch.ones(1).cuda().device == torch.device("cuda:1")
    assert torch.ones(1, device="cuda").get_device() == torch.cuda.current_device() == 0
    assert torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.is_bf16_supported()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(2)


@check
def tensors_say_where_they_are():
    host = torch.arange(4.0)
    gpu = host.to("cuda")
    made = [gpu + 1, gpu[1:], gpu.new_zeros(2), torch.zeros_like(gpu), copy.deepcopy(gpu)]
    made += [torch.tensor([1], device=0), torch.as_tensor(host, device="cuda"), host.type_as(gpu)]
    made += [host.to("cuda", torch.half), gpu.new([1, 2]), gpu.long().histc(2, 0, 4)]
    made += [torch.cuda.FloatTensor([1]), nn.Parameter(gpu).data, torch.cat([gpu, gpu]).sum()]
    assert [str(each.device) for each in made] == ["cuda:0"] * len(made)
    assert not any(each.is_cuda for each in (host, gpu.cpu(), host.clone().copy_(gpu)))
    assert repr(gpu) == "tensor([0., 1., 2., 3.], device='cuda:0')"
    assert host.pin_memory().is_pinned()
    gpu.zero_()
    assert host.sum() == 6
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda
        assert torch.tensor([1]).is_cuda
    torch.set_default_device("cuda")
    assert nn.Linear(2, 2).weight.is_cuda
    assert torch.tensor([1]).is_cuda
    torch.set_default_device(None)


@check
def tensors_move_between_gpus():
    first = torch.arange(4.0, device="cuda:0")
    moved = [first.to("cuda:1"), first.cuda(1), first.to(dtype=torch.half, device=1)]
    assert [(str(it.device), it.tolist()) for it in moved] == [("cuda:1", [0, 1, 2, 3])] * 3
    assert first.to("cuda:1").cpu().device.type == "cpu"


@check
def signal_handler_waits_for_the_call_and_finds_the_gpu():
    seen = []

    def handler(*_):
        seen.append(torch.tensor([1], device="cuda").is_cuda)

    def signalling(value):
        signal.raise_signal(signal.SIGUSR1)
        return len(seen)

    signal.signal(signal.SIGUSR1, handler)
    assert signal.getsignal(signal.SIGUSR1) is handler
    assert torch.ones(1).apply_(signalling).item() == 0
    assert seen == [True]


@check
def mixing_devices_raises():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) + torch.ones(2).cuda()
    with pytest.raises(RuntimeError, match="same device"):
        nn.Linear(2, 2).cuda()(torch.ones(1, 2))
    with pytest.raises(TypeError, match="cuda:0 device type tensor to numpy"):
        torch.ones(2).cuda().numpy()
    assert (torch.tensor(2.0) * torch.ones(2).cuda()).is_cuda


@check
def gradients_follow_their_tensors():
    host, model = torch.ones(1, 2, requires_grad=True), nn.Linear(2, 2).cuda()
    model(host.cuda()).sum().backward()
    assert (host.grad.is_cuda, model.weight.grad.is_cuda) == (False, True)


@check
def optimizers_of_each_kind_agree_with_the_cpu():
    for options in ({"fused": True}, {"foreach": True}, {"foreach": False}):
        models = [model := nn.Linear(4, 4), copy.deepcopy(model).cuda()]
        for each in models:
            optimizer = torch.optim.AdamW(each.parameters(), **options)
            each(torch.ones(4, device=each.weight.device)).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
            assert optimizer.state[each.weight]["exp_avg"].device == each.weight.device
        torch.testing.assert_close(models[0].weight, models[1].weight.cpu())


@check
def a_mode_of_the_scripts_sees_the_optimizers_calls():
    seen = set()

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(str(op))
            return op(*args, **kwargs or {})

    model = nn.Linear(2, 2).cuda()
    model(torch.ones(2).cuda()).sum().backward()
    with Mode():
        torch.optim.AdamW(model.parameters(), foreach=True).step()
    assert {"aten._foreach_lerp_.Scalar", "aten._local_scalar_dense.default"} <= seen


@check
def autocast_and_the_scaler_work():
    model, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler(init_scale=2.0**40)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.clone()
    with torch.autocast("cuda"):
        out = model(torch.ones(1, 4, device="cuda"))
        assert (out.dtype, out.softmax(1).dtype) == (torch.float16, torch.float32)
    scaler.scale(out.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(model.weight, before)
    assert scaler.get_scale() == 2.0**39


@check
def the_gpu_has_random_numbers_of_its_own():
    torch.manual_seed(1)
    host, gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = nn.functional.dropout(torch.randn(64, device="cuda"))
    assert torch.equal(torch.get_rng_state(), host)
    assert not torch.equal(nn.functional.dropout(torch.randn(64, device="cuda")), first)
    torch.cuda.set_rng_state(gpu)
    assert torch.equal(nn.functional.dropout(torch.randn(64, device="cuda")), first)
    own = torch.Generator("cuda").manual_seed(5)
    state, first = own.get_state(), torch.rand(4, device="cuda", generator=own)
    assert torch.equal(torch.rand(4, device="cuda", generator=own.set_state(state)), first)


@check
def loading_follows_map_location():
    torch.save(torch.ones(2, device="cuda:1"), file := io.BytesIO())
    places = {"cuda:1": None, "cpu": "cpu", "cuda:0": {"cuda:1": "cuda:0"}}
    for place, location in places.items():
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert (str(loaded.device), loaded.tolist()) == (place, [1, 1])


@check
def memory_is_counted():
    before = torch.cuda.memory_allocated()
    block = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() - before == 1 << 20
    del block
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() >= before + (1 << 20)
    assert "Allocated memory" in torch.cuda.memory_summary()


@check
def events_time_a_stream():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        start.record()
        assert torch.cuda.current_stream() == side
        end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0


@check
def attention_runs_whichever_kernel_is_asked_for():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    heads = torch.ones(1, 1, 4, 8, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(nn.functional.scaled_dot_product_attention(heads, heads, heads), heads)


@check
def an_lstm_takes_packed_sequences_and_autocast():
    lstm, padded = nn.LSTM(4, 4).cuda(), torch.ones(3, 2, 4, device="cuda")
    packed = nn.utils.rnn.pack_padded_sequence(padded, [2, 3], enforce_sorted=False)
    out, lengths = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])
    assert (out.is_cuda, lengths.is_cuda, lengths.tolist()) == (True, False, [2, 3])
    with torch.autocast("cuda"):
        rounded = lstm(padded)[0]
    torch.testing.assert_close(rounded[:, 1].float(), out[:, 1], atol=0.01, rtol=0)
    (out.sum() + rounded.sum()).backward()
    assert lstm.weight_hh_l0.grad.is_cuda


@check
def nvtx_marks_nothing():
    with torch.autograd.profiler.emit_nvtx(), torch.cuda.nvtx.range("step"):
        assert torch.ones(1, device="cuda").item() == 1


@check
def a_thread_sees_the_gpu_too():
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.ones(1, device="cuda") + 1))
    thread.start()
    thread.join()
    assert found[0].is_cuda


@check
def a_loader_pins_what_its_workers_give():
    loader = torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1, pin_memory=True)
    assert [(each.is_pinned(), each.cuda().sum().item()) for each in loader] == [(1, 1), (1, 5)]


@check
def nccl_refuses_what_it_cannot_carry():
    dist.init_process_group("nccl")
    assert dist.get_backend() == "nccl"
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="Tensors must be contiguous"):
        dist.broadcast(torch.ones(2, 3).cuda().T, 0)
    with pytest.raises(TypeError, match="not supported for NCCL process group: Short"):
        dist.all_reduce(torch.ones(1).short().cuda())
    with pytest.raises(ValueError, match=r"Cannot use ReduceOp\.BOR with NCCL"):
        dist.all_reduce(torch.ones(1).long().cuda(), dist.ReduceOp.BOR)
    with pytest.raises(ValueError, match="output tensor size must be equal to world_size times"):
        dist.all_gather_into_tensor(torch.ones(3).cuda(), torch.ones(2).cuda())
    with dist._coalescing_manager(device=torch.device("cuda", 0)):
        dist.all_reduce(torch.ones(1).cuda())
    dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="gloo"))
    dist.all_gather_object(objects := [None], "text")
    assert (total, objects) == (1, ["text"])
    dist.destroy_process_group()


@pytest.mark.parametrize("name", CHECKS)
def test_as_on_a_gpu(name, faultinject):
    run = faultinject.run(CHECKS[name], ranks=1, fake_gpus=2)
    assert run.status == "completed", run.story()


def views_seen(way):
    seen = []

    def note(_, op, types, args=(), kwargs=None):
        seen.append(str(op))
        return torch.ones(1)

    class Mode(TorchDispatchMode):
        __torch_dispatch__ = note

    class Kind(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        __torch_dispatch__ = classmethod(note)

    with torch.inference_mode():
        plain = torch.ones(1)
        if way == "mode":
            with Mode():
                torch.ones(1).t()
        else:
            ways = {
                "constructor": lambda: Kind([1.0]),
                "as_subclass": lambda: plain.as_subclass(Kind),
                "_make_subclass": lambda: torch.Tensor._make_subclass(Kind, plain),
                "wrapper": lambda: torch.Tensor._make_wrapper_subclass(Kind, [1]),
            }
            ways[way]().t()
    return seen


@pytest.mark.parametrize("way", ["mode", "constructor", "as_subclass", "_make_subclass", "wrapper"])
def test_the_scripts_first_mode_or_subclass_sees_views(way, faultinject):
    run = faultinject.run(functools.partial(views_seen, way), ranks=1, fake_gpus=1)
    assert run.results[0][-1] == "aten.t.default"


def test_a_gauge_gives_0_with_a_note(faultinject):
    run = faultinject.run(lambda: [torch.cuda.utilization(0)], ranks=1, fake_gpus=1)
    assert run.results == [[0]]
    assert any("torch.cuda.utilization gave 0" in note for note in run.notes)


def test_sync_batch_norm_equals_batch_norm_of_the_whole_batch(faultinject):
    def job():
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        torch.manual_seed(0)
        whole, weights = torch.randn(6, 3, 4, requires_grad=True), torch.randn(6, 3, 4)
        own = slice(2) if rank else slice(2, None)
        part = whole[own].detach().cuda().requires_grad_()
        plain, synced = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).cuda()
        ((expected := plain(whole)) * weights).sum().backward()
        ((found := synced(part)) * weights[own].cuda()).sum().backward()
        dist.all_reduce(synced.weight.grad)
        torch.testing.assert_close(found.cpu(), expected[own])
        torch.testing.assert_close(part.grad.cpu(), whole.grad[own])
        torch.testing.assert_close(synced.weight.grad.cpu(), plain.weight.grad)
        torch.testing.assert_close(synced.running_var.cpu(), plain.running_var)
        dist.destroy_process_group()

    run = faultinject.run(job, fake_gpus=2)
    assert run.status == "completed", run.story()


def test_a_sum_may_be_multiplied_first(faultinject):
    def job():
        dist.init_process_group("nccl")
        given, part = torch.ones(4, device=dist.get_rank()), torch.empty(2, device=dist.get_rank())
        dist.reduce_scatter_tensor(part, given, dist._make_nccl_premul_sum(0.25))
        dist.all_reduce(given, dist._make_nccl_premul_sum(3.0))
        return part.tolist(), given.tolist()

    assert faultinject.run(job, fake_gpus=2).results == [([0.5] * 2, [6] * 4)] * 2


def test_a_mesh_chooses_the_gpu_that_device_id_left_unchosen(faultinject):
    def job():
        dist.init_process_group(device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        dist.device_mesh.init_device_mesh("cuda", (2,))
        return dist.get_backend(), torch.cuda.current_device()

    assert faultinject.run(job, fake_gpus=2).results == [("nccl", 0), ("nccl", 1)]
