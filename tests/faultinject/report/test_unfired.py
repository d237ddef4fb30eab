"""A fault that never fires says why."""

import sys

import torch
import torch.distributed as dist

import hangsim

WHY = {
    "kill at=all_reduce nth=9": "It came to all_reduce 2 times, and nth is 9.",
    "kill at=all_reduce group=0-1": "Its all_reduce calls were in other groups: rank 0.",
    "kill at=gather": "It never called gather.",
    "kill optimizer_step=3": "It took 0 optimizer steps.",
    "kill after=1h": "It ran for only",
    "kill at=dataloader": "It fetched no batch from a DataLoader.",
    "torn_write": "It saved nothing to a file",
    "disk_full at=all_reduce": "It wrote no checkpoint's file from then on.",
    "nan at=barrier": "It passed on no floating-point tensor from then on.",
    "kill at=shop.goods:unused": "was found, but no call of it was seen",
    "kill at=shop.goods:lod": "shop.goods has no function lod. Did you mean at=shop.goods:load?",
    "kill at=goods:load": "No module goods was imported. Did you mean at=shop.goods:load?",
    "kill at=shop:load nth=3": "It came to shop:load 2 times, and nth is 3.",
    "kill at=shop.goods:load nth=3": "It came to shop.goods:load 2 times, and nth is 3.",
}


def test_each_trigger_has_its_reason(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").write_text("from .goods import load\n")
    (tmp_path / "shop/goods.py").write_text("def load(): ...\ndef unused(): ...\n")

    def job():
        sys.path.insert(0, str(tmp_path))
        import shop
        from shop.goods import load as fetch

        dist.init_process_group("gloo")
        for function in (shop.load, fetch):
            function()
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    run = hangsim.inject(job, ranks=1, faults=list(WHY), backend="gloo", preload=["pytest"])

    for note, why in zip(run.notes, WHY.values(), strict=True):
        assert "never fired" in note
        assert why in note
