"""What becomes of each setting that `accelerate config` or `accelerate launch` can give. docs/launcher.md shows it."""

from enum import Enum
from fnmatch import fnmatchcase
from typing import NamedTuple


class Handling(Enum):
    HONOURED = "Honoured"
    REFUSED = "Refused"
    LOGGED = "Logged, since they cannot change the result"
    LAUNCHERS_OWN = "Carried out by the launcher"


class Row(NamedTuple):
    names: str  # As the launcher's flags are named, with spaces between. A * stands for the rest of a name.
    handling: Handling
    meaning: str


HONOURED, REFUSED, LOGGED, LAUNCHERS_OWN = Handling

#: The first row that has a name counts.
TABLE = (
    Row("cpu use_cpu", HONOURED, "As `--device cpu`."),
    Row("mixed_precision", HONOURED, "As `--precision`; `no` is fp32. `fp8` is refused."),
    Row(
        "num_processes num_machines",
        HONOURED,
        "The run is refused if the launcher starts fewer, as it does under `--cpu` and `MULTI_CPU`.",
    ),
    Row("num_cpu_threads_per_process", HONOURED, "As `--threads`. So is your own `OMP_NUM_THREADS`."),
    Row("gradient_accumulation_steps", HONOURED, "Splits a process's share of `--batch-size` into so many passes."),
    Row("dynamo_backend", HONOURED, "As `--compile on`, with that backend; `no` is `--compile off`."),
    Row(
        "dynamo_mode dynamo_use_fullgraph dynamo_use_dynamic",
        HONOURED,
        "Given to `torch.compile`. A full graph is asked of each block, if the model has blocks.",
    ),
    Row("dynamo_use_regional_compilation", HONOURED, "Compiles each block, and not the whole model."),
    Row(
        "distributed_type use_fsdp",
        HONOURED,
        "`FSDP` is `--parallel fsdp`. `NO`, `MULTI_GPU` and `MULTI_CPU` are DDP. All other types are refused.",
    ),
    Row(
        "fsdp_reshard_after_forward fsdp_sharding_strategy",
        HONOURED,
        "`false` and `SHARD_GRAD_OP` keep a block gathered from its forward pass to its backward pass. `HYBRID_SHARD` "
        "is `--parallel hsdp`, `HYBRID_SHARD_ZERO2` is both, and `NO_SHARD` is DDP.",
    ),
    Row(
        "fsdp_auto_wrap_policy fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params",
        HONOURED,
        "What is gathered on its own: the modules of the named classes, or else all blocks (`TRANSFORMER_BASED_WRAP`); "
        "the blocks with at least so many parameters (`SIZE_BASED_WRAP`); or nothing (`NO_WRAP`). The class of a "
        "single layer, such as `Linear`, is refused.",
    ),
    Row("fsdp_activation_checkpointing", HONOURED, "As `--activation-checkpointing`."),
    Row("fsdp_offload_params", HONOURED, "As `--cpu-offload`."),
    Row(
        "use_parallelism_config parallelism_config_dp_replicate_size parallelism_config_dp_shard_size",
        HONOURED,
        "So many copies of the model, each split among so many processes. The product must be the number of processes.",
    ),
    Row(
        "parallelism_config_tp_size parallelism_config_cp_size parallelism_config_sp_size",
        REFUSED,
        "There is no tensor, context or sequence parallelism. Set it to 1, and shard with FSDP.",
    ),
    Row(
        "use_deepspeed use_megatron_lm", REFUSED, "DeepSpeed and Megatron-LM are not supported. Use `--parallel fsdp`."
    ),
    Row("tpu tpu_use_cluster", REFUSED, "TPUs are not supported."),
    Row("mpirun_hostfile", REFUSED, "MPI is not supported. Use `launch/cpu.sh`, or `launch/node.sh` on each machine."),
    Row("gradient_clipping", REFUSED, "Accelerate gives it to DeepSpeed alone. Use `--optim.clip`."),
    Row(
        "fsdp_activation_checkpointing_offload",
        REFUSED,
        "Activations stay on the GPU. Turn it off, and lower `--micro-batch-size` if memory runs out.",
    ),
    Row("fsdp_ignored_modules", REFUSED, "Every module is sharded. Leave it out."),
    Row("fsdp_version fsdp_use_orig_params", LOGGED, "It is always torch's FSDP2."),
    Row("fsdp_state_dict_type", LOGGED, "Checkpoints have one format, which resumes on any layout."),
    Row(
        "fsdp_cpu_ram_efficient_loading fsdp_sync_module_states",
        LOGGED,
        "Each process builds or reads its own part of the weights.",
    ),
    Row(
        "fsdp_backward_prefetch fsdp_backward_prefetch_policy fsdp_forward_prefetch",
        LOGGED,
        "FSDP2 gathers the next block ahead by itself.",
    ),
    Row(
        "parallelism_config_cp_* parallelism_config_sp_* fp8_* megatron_lm_* mpirun_* tpu_* vm env commands "
        "command_file downcast_bf16 main_training_function aws_*",
        LOGGED,
        "They tune something that is refused when it is turned on, or that runs elsewhere.",
    ),
    Row(
        "deepspeed_* zero_stage zero3_* offload_optimizer_* offload_param_*",
        LOGGED,
        "The same for DeepSpeed. `--cpu-offload` keeps weights and optimizer state on the host.",
    ),
    Row(
        "config_file compute_environment multi_gpu gpu_ids enable_cpu_affinity module no_python",
        LAUNCHERS_OWN,
        "What is started, and where.",
    ),
    Row(
        "machine_rank main_process_ip main_process_port same_network rdzv_backend rdzv_conf",
        LAUNCHERS_OWN,
        "How the machines find each other.",
    ),
    Row("max_restarts monitor_interval", LAUNCHERS_OWN, "A restarted job resumes from its last checkpoint."),
    Row("debug quiet tee log_dir role", LAUNCHERS_OWN, "The launcher's own output."),
)


def row_for(name: str) -> Row | None:
    return next((row for row in TABLE if any(fnmatchcase(name, pattern) for pattern in row.names.split())), None)
