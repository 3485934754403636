"""Running a sweep on Cloud TPU or Slurm."""
