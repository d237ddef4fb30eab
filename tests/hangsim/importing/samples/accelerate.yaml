compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 4
num_processes: 32
rdzv_backend: c10d
use_cpu: false
parallelism_config:
  parallelism_config_tp_size: 2
  parallelism_config_dp_shard_size: 16
