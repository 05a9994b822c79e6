# DDP on several machines; num_processes counts them all. Run it on each, with its own rank.
#   accelerate launch --config_file launch/nodes.yaml --machine_rank 0 --main_process_ip HOST recipes/lm.py FLAGS...
compute_environment: LOCAL_MACHINE
distributed_type: 'MULTI_GPU'
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
