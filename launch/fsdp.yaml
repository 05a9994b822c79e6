# The same as ddp.yaml with the recipe's --parallel fsdp. Accelerate's own fsdp_* settings have no effect.
#   accelerate launch --config_file launch/fsdp.yaml --num_processes 4 recipes/lm.py FLAGS...
compute_environment: LOCAL_MACHINE
distributed_type: 'FSDP'
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
