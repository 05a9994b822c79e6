# One GPU.
#   accelerate launch --config_file launch/gpu.yaml recipes/lm.py FLAGS...
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
