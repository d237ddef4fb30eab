from pathlib import Path

import pytest

from hangsim import ScenarioError, simulate

MEGATRON = (Path(__file__).with_name("samples") / "megatron.sbatch").read_text()
TWO_NODES = "#SBATCH --nodes=2 --gpus-per-node=4\n"


def line_with(text, word):
    return next(line for line in text.splitlines() if word in line)


def test_megatron_job_is_read_whole_and_each_value_says_its_line(imported):
    job, result = imported(job_sbatch=MEGATRON)

    assert (job.cluster.nodes, job.cluster.ranks_per_node, job.cluster.hardware) == (16, 8, "a100")
    assert (job.stack.launcher, job.stack.rendezvous) == ("slurm+torchrun", "c10d")
    assert (job.stack.framework, job.stack.max_restarts) == ("megatron", 2)
    assert job.stack.env == {
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "900",
        "SLURM_KILL_BAD_EXIT": "1",
        "SLURM_WAIT": "60",
    }
    assert (job.timeouts.job, job.timeouts.rendezvous) == (36 * 3600, 1200)
    assert {job.timeouts.process_group, *(s.timeout for s in job.program[1:4])} == {1200}
    assert list(job.parallel.items()) == [("tp", 4), ("dp", "auto"), ("pp", 4)]
    assert "microbatches: 8," in result.text
    assert line_with(result.text, "max_restarts").endswith("# job.sbatch:23 --max-restarts")
    assert "# GUESS" in line_with(result.text, "torch:")
    assert (result.notes, simulate(job).status) == ([], "completed")


@pytest.mark.parametrize(
    "saved",
    [
        MEGATRON.replace("\n", "\r\n").encode(),
        MEGATRON.encode("utf-8-sig"),
        MEGATRON.encode("utf-16"),
    ],
    ids=["crlf", "bom", "utf-16"],
)
def test_script_saved_on_windows_reads_the_same(imported, saved):
    from hangsim.importing import import_files

    clean = imported(job_sbatch=MEGATRON)[1]
    Path("job.sbatch").write_bytes(saved)
    assert import_files(["job.sbatch"], "job") == clean


@pytest.mark.parametrize(
    ("time", "minutes"),
    [
        ("-t 90", 90),
        ("-t10:30", 11),
        ("--time 48:00:00", 2880),
        ("--time=2-3", 3060),
        ("--time=2-03:30", 3090),
        ('--time="1-00:00:01"', 1441),
        ("--time=0", None),
        ("--time=UNLIMITED", None),
    ],
)
def test_times_are_read_as_slurm_reads_them(imported, time, minutes):
    job, _ = imported(f"#SBATCH {time}\ntorchrun train.py")
    assert job.timeouts.job == (minutes and minutes * 60)
    assert simulate(job).status == "completed"


@pytest.mark.parametrize(
    "asked",
    [
        "-N2 --gres=gpu:4",
        "--nodes 2 --gres=tmp:10G,gpu:h100:4",
        "-N 2 --gpus-per-node=h100:4",
        "-N 2 -G 8",
        "-N 2 -n 2 --gpus-per-task 4",
        "--ntasks=4 --ntasks-per-node=2 --gpus-per-task=2",
    ],
)
def test_ways_to_ask_for_two_nodes_of_four_gpus(imported, asked):
    command = "srun --tasks-per-node=1 torchrun --nnodes=$SLURM_NNODES --nproc-per-node=gpu a.py"
    job, result = imported(f"#SBATCH {asked}\n{command}")
    assert (job.cluster.nodes, job.cluster.ranks_per_node, result.notes) == (2, 4, [])
    assert "cluster.ranks_per_node" not in result.guesses


@pytest.mark.parametrize(
    "script",
    [
        "N=3; torchrun --nproc-per-node $((2 * N)) a.py",
        "N=$(expr 2 \\* 3); torchrun --nproc_per_node=${N} a.py",
        'A=(--nproc-per-node); A+=(6); torchrun "${A[@]}" a.py',
        "G=a100:6; torchrun --nproc ${G##*:} a.py",
        "N=2; if [ $N -ge 4 ]; then :; elif [[ $N == 2 ]]; then N=6; fi; torchrun --nproc $N a.py",
        "S=big; case $S in small) N=1;; b*) N=6;; esac; torchrun --nproc $N a.py",
        'N=6; if [ -z "$1" ]; then N=0; exit 1; fi; torchrun --nproc $N a.py',
        'go() { torchrun --nproc "$1" a.py; }\ncd run && go 6',
        'C="torchrun --nproc 6"; eval "$C a.py"',
        "export N=6; singularity exec --nv x.sif bash <<'EOF'\ntorchrun --nproc $N a.py\nEOF",
        "pip install deepspeed; echo torchrun; torchrun \\\n  --nproc 6 \\\n  a.py --nproc 3",
    ],
)
def test_shell_is_worked_out_as_bash_would(imported, script):
    job, result = imported(script)
    assert (job.cluster.ranks_per_node, result.notes) == (6, [])
    assert "cluster.ranks_per_node" not in result.guesses


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("N=$(nvidia-smi -L | wc -l)", "the output of a command, at job.sbatch:3"),
        ("true", "$N is not set in the script"),
        ("N=$1", "$1 is the script's argument"),
        ("N=2; [ -f big ] && N=8", "$N depends on the condition at job.sbatch:3"),
        ("N=many", '"many" is not a whole number'),
    ],
)
def test_value_that_cannot_be_known_is_named_and_its_stand_in_marked(imported, setting, reason):
    job, result = imported(
        f"{TWO_NODES}{setting}\nsrun torchrun --nnodes 2 --nproc-per-node $N a.py"
    )
    assert result.notes[0].startswith("job.sbatch:4: --nproc-per-node is not resolved")
    assert reason in result.notes[0]
    assert (job.cluster.ranks_per_node, "cluster.ranks_per_node" in result.guesses) == (4, True)


def test_default_that_the_environment_may_override_is_a_guess(imported):
    job, result = imported("torchrun --nproc-per-node $((${GPUS:-3} * 2)) a.py")
    assert job.cluster.ranks_per_node == 6
    assert "GUESS" in line_with(result.text, "unless $GPUS is set")


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("set -e\n#SBATCH -N 4\ntorchrun a.py", ":3: sbatch ignores this line"),
        ("#SBATCH -N $NODES\ntorchrun a.py", ":2: -N is not resolved: sbatch expands no variable"),
        ("#SBATCH -t 2h\ntorchrun a.py", ':2: -t is not resolved: "2h" is not one of Slurm'),
        ("NCCL_IB_TIMEOUT=22\ntorchrun a.py", ":2: NCCL_IB_TIMEOUT is not exported"),
        (f"{TWO_NODES}srun torchrun a.py", ":2: the job has 2 nodes, but uses 1"),
        (f"{TWO_NODES}torchrun --nnodes 2 a.py", ":3: without srun, torchrun starts only on"),
        ("#SBATCH --ntasks-per-node=4\nsrun torchrun a.py", ":3: srun starts torchrun 4 times"),
        ("CUDA_LAUNCH_BLOCKING=1 torchrun a.py", ":2: CUDA_LAUNCH_BLOCKING is left out"),
        ("export NCCL_TIMEOUT=3600\ntorchrun a.py", ":2: NCCL_TIMEOUT is left out"),
        ("timeout 2h torchrun a.py", ":2: timeout is left out"),
        ("torchrun a.py --exit-duration-in-mins 60", ":2: --exit-duration-in-mins is left out"),
        ("#SBATCH --gres=gpu:v100:4\ntorchrun a.py", ":2: v100 is left out"),
        ("source site.sh\ntorchrun a.py", ":2: site.sh is not read"),
        ("torchrun --nproc 4 a.py --tensor-model-parallel-size 3", ":2: tp of 3 is left out"),
        ("torchrun a.py\ntorchrun b.py", ":2: left out: the job is taken from job.sbatch:3"),
    ],
)
def test_what_does_not_act_as_it_reads_is_pointed_out(imported, script, note):
    assert note in "\n".join(imported(script)[1].notes)


@pytest.mark.parametrize(
    ("command", "launcher", "framework", "timeout_s"),
    [
        ("srun --ntasks-per-node=4 python a.py", "slurm", None, 600),
        ("DEEPSPEED_TIMEOUT=45 deepspeed -H hosts a.py", "deepspeed", "deepspeed", 2700),
        (
            "srun accelerate launch --multi_gpu --num_machines 2 --num_processes 8 a.py "
            "--ddp_timeout=7200",
            "slurm+torchrun",
            "transformers",
            7200,
        ),
        (
            "srun torchrun --nnodes 2 --nproc_per_node 4 -m torchtitan.train",
            "slurm+torchrun",
            "torchtitan",
            300,
        ),
    ],
)
def test_launchers_and_frameworks(imported, command, launcher, framework, timeout_s):
    job, _ = imported(TWO_NODES + command)
    assert (job.cluster.nodes, job.cluster.ranks_per_node) == (2, 4)
    assert (job.stack.launcher, job.stack.framework) == (launcher, framework)
    assert (job.timeouts.process_group, simulate(job).status) == (timeout_s, "completed")


def test_torchtitan_shortens_every_groups_timeout_for_training(imported):
    options = "--parallelism.tensor_parallel_degree 2 --comm.train-timeout-seconds=40"
    job, _ = imported(f"torchrun --nproc 8 -m torchtitan.train {options}")
    changes = [(step.group, step.timeout) for step in job.program if step.op == "set_timeout"]
    assert changes == [(None, 40), ("tp", 40), ("dp", 40)]


def test_scripts_that_it_sources_or_starts_are_read_if_they_are_given(imported):
    job, result = imported(
        f"{TWO_NODES}source ./site.sh\nsrun bash scripts/run.sh 3",
        run_sh='torchrun --nnodes $SLURM_NNODES --nproc 4 --max-restarts "$1" a.py',
        site_sh="export NCCL_IB_TIMEOUT=22",
    )
    assert (job.world_size, job.stack.max_restarts, result.notes) == (8, 3, [])
    assert (job.stack.launcher, job.stack.env) == ("slurm+torchrun", {"NCCL_IB_TIMEOUT": "22"})


def test_nothing_is_run(imported):
    imported("X=$(touch a) `touch b`\ntouch c; eval 'touch d' > e\ntorchrun $(touch f) a.py")
    assert [path.name for path in Path().iterdir()] == ["job.sbatch"]


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ('echo\ntorchrun "a.py', "job.sbatch:3: this is not valid bash"),
        ("ls", "starts no Python job"),
        ("#" * 200_001, "over the limit of 200,000 bytes"),
        ("A=aaaa\n" + "A=$A$A\n" * 60, "a value grows past 200,000 characters"),
        ("f() { f; }; f", "nested too deeply"),
        (
            "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(30)) + "f30",
            "over 10,000 commands",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_script_that_cannot_be_read_is_refused(imported, script, problem):
    with pytest.raises(ScenarioError, match=problem):
        imported(script)


@pytest.mark.parametrize(
    "option", ["--signal=B:USR1@90", "--requeue", "--no-requeue", "--no-kill", "--time-min=60"]
)
def test_option_that_a_scenario_cannot_say_is_named_and_puts_nothing_in_doubt(imported, option):
    plain = imported(f"{TWO_NODES}\nsrun python train.py")[1]
    result = imported(f"{TWO_NODES}#SBATCH {option}\nsrun python train.py")[1]
    (note,) = set(result.notes) - set(plain.notes)
    assert note.startswith(f"job.sbatch:3: {option.partition('=')[0]} is left out: ")
    assert note in result.text
    assert result.guesses == plain.guesses


@pytest.mark.parametrize(
    ("script", "nodes", "ranks"),
    [
        ("#SBATCH -N 4\nfor n in $HOSTS; do srun -N1 -n1 -w $n python a.py & done", 4, 1),
        ("#SBATCH -N 4 --gres=gpu:8\nmpirun -np 16 python a.py", 4, 4),
        ("#SBATCH -N 4 --gres=gpu:8\nmpirun -np 4 -npernode 2 python a.py", 2, 2),
        ("#SBATCH --ntasks=16 --gpus-per-task=1\nsrun python a.py", 2, 8),
        ("#SBATCH --ntasks=16 --gres=gpu:4\nsrun python a.py", 4, 4),
    ],
)
def test_tasks_that_are_not_placed_are_all_there_as_a_guess(imported, script, nodes, ranks):
    job, result = imported(script)
    assert (job.cluster.nodes, job.cluster.ranks_per_node) == (nodes, ranks)
    assert {"cluster.nodes", "cluster.ranks_per_node"} & set(result.guesses)


@pytest.mark.parametrize("launcher", ["ft_launcher", "tune run", "$TORCHRUN"])
def test_launcher_with_torchruns_options_is_guessed_to_act_like_it(imported, launcher):
    options = "--nnodes 2 --nproc_per_node 3 --max-restarts 5"
    job, result = imported(f"{TWO_NODES}srun {launcher} {options} a.py")
    assert (job.stack.launcher, job.stack.max_restarts) == ("slurm+torchrun", 5)
    assert (job.cluster.ranks_per_node, "stack.launcher" in result.guesses) == (3, True)


def test_image_named_after_a_launcher_is_not_the_job(imported):
    job, _ = imported(f"{TWO_NODES}srun -J create python a.py\ndocker build -t deepspeed .")
    assert job.stack.launcher == "slurm"


@pytest.mark.parametrize(("step", "minutes"), [(30, 30), (600, 60)])
def test_shorter_of_the_jobs_and_the_steps_time_holds(imported, step, minutes):
    assert imported(f"#SBATCH -t 60\nsrun -t {step} python a.py")[0].timeouts.job == minutes * 60


@pytest.mark.parametrize(
    ("option", "is_async"),
    [
        ("--async-save", True),
        ("--checkpoint.async_mode async", True),
        ("--checkpoint.async_mode disabled", False),
    ],
)
def test_checkpoint_is_written_in_the_background_if_asked(imported, option, is_async):
    job, _ = imported(f"torchrun --nproc 2 a.py {option}")
    assert (job.program[-2].body[1].is_async, simulate(job).status) == (is_async, "completed")


def test_sruns_own_signal_is_named_too(imported):
    result = imported(f"{TWO_NODES}srun --signal=USR1@90 python train.py")[1]
    assert "job.sbatch:3: --signal is left out" in result.text
