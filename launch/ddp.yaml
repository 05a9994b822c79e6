# DDP on the GPUs of one machine.
#   accelerate launch --config_file launch/ddp.yaml --num_processes 4 recipes/lm.py FLAGS...
compute_environment: LOCAL_MACHINE
distributed_type: 'MULTI_GPU'
num_machines: 1
num_processes: 8
