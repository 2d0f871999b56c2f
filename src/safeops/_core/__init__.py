"""What every package uses: checks, the choice of kernel or reference, and private torch APIs."""
