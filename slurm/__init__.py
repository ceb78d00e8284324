"""The batch script's template. It is installed as `launch.slurm`."""
