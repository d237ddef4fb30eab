"""What Slurm prints. Checked against slurmstepd's strings, and public reports."""

from ..vocabulary import Sign, Vocabulary

_NO_ERROR = "no rank had reported an error by then."

VOCABULARY = Vocabulary(
    Sign(
        "time_limit",
        "killed",
        "CANCELLED AT {when} DUE TO TIME LIMIT",
        "DUE TO TIME LIMIT",
        role="alone",
        outside=True,
        says="The scheduler ended the job",
        advice=(
            "If the job was still training, ask for more time. If not, it hung where no timer "
            "runs: py-spy dump --pid PID on each rank shows where.",
        ),
    ),
    Sign(
        "preempted",
        "killed",
        "CANCELLED AT {when} DUE TO PREEMPTION",
        "DUE TO PREEMPTION",
        role="alone",
        outside=True,
        says="The scheduler preempted the job",
        blames_nobody=_NO_ERROR,
        advice=(
            "Resume from a checkpoint under sbatch --requeue, or use a partition or QOS that is "
            "not preempted.",
        ),
    ),
    Sign(
        "requeued",
        "killed",
        "CANCELLED AT {when} DUE TO JOB REQUEUE",
        "DUE TO JOB REQUEUE",
        role="alone",
        outside=True,
        says="The scheduler requeued the job",
        blames_nobody=_NO_ERROR,
        advice=(
            "See why with sacct --duplicates -j JOB: a preemption, a failed node or scontrol "
            "requeue. The job starts again, so let it resume from a checkpoint.",
        ),
    ),
    Sign(
        "node_failure",
        "killed",
        "CANCELLED AT {ended} DUE TO NODE FAILURE",
        "DUE TO NODE FAILURE",
        "error: Node failure on",
        role="alone",
        outside=True,
        says="The scheduler ended the job, as one of its nodes had failed",
        blames_nobody="Slurm does not say which ranks ran on that node.",
        advice=(
            'Resubmit with --exclude=NODE, and report {host}. srun\'s "Node failure on" and '
            "slurmctld's log name it. The CANCELLED line names only the node that printed it.",
        ),
    ),
    Sign(
        "launch_failed",
        "setup_error",
        "srun: error: Task launch for {_} failed on node {host}:",
        role="alone",
        outside=True,
        survivable=True,
        says="Slurm could not start the job's tasks",
        blames_nobody="they had not started.",
        advice=("If it is always {host}, resubmit with --exclude=NODE, and report it.",),
    ),
    Sign(
        "task_failure",
        "killed",
        "DUE TO TASK FAILURE",
        role="alone",
        outside=True,
        weak=True,
        says="The scheduler ended the job, as one of its tasks had failed",
        advice=("Find the first task that srun reports, and read the end of its own log.",),
    ),
    Sign(
        "cancelled",
        "killed",
        "*** JOB {_} CANCELLED AT",
        "*** STEP {_} CANCELLED AT",
        role="alone",
        outside=True,
        weak=True,
    ),
    Sign(
        "srun_failed",
        None,
        "srun: error: {host}: task {ranks}: {how}",
        "srun: error: {host}: tasks {ranks}: {how}",
        role="alone",
        outside=True,
    ),
    prefix=r"error: Node failure on (?P<host>[\w.,\[\]-]{1,80})",
)
