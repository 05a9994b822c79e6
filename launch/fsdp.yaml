# The same as ddp.yaml with the recipe's --parallel fsdp. docs/launcher.md lists the fsdp_* settings that you can add.
#   accelerate launch --config_file launch/fsdp.yaml --num_processes 4 recipes/lm.py FLAGS...
compute_environment: LOCAL_MACHINE
distributed_type: 'FSDP'
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
