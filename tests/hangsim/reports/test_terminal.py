from hangsim.reports.terminal import short_name


def test_long_command_keeps_its_launcher_and_its_script():
    command = (
        "torchrun --standalone --nproc-per-node=2 --max-restarts=1 examples/frameworks/train.py out"
    )
    assert short_name(command) == "torchrun ... --max-restarts=1 examples/frameworks/train.py out"
    assert len(short_name("x" * 1000)) == 80
    assert short_name(command[:80]) == command[:80]
