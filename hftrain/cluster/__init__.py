"""Runs on Slurm: a snapshot of the code, the job's submission, and what each node does to save, requeue and retry."""
