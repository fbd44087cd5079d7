# Each point of a sweep as a Slurm job on one GPU. Needs the `slurm` extra.
#   python -m runner -m job=warm_mineru shape_grid.step=32,64 hydra/launcher=slurm hydra.launcher.partition=gpu
defaults:
  - submitit_slurm

timeout_min: 240
cpus_per_task: 4
gpus_per_node: 1
array_parallelism: 16
stderr_to_stdout: true
