"""What every job that trains shares: taking each run to its end, in its folder of a workdir."""
