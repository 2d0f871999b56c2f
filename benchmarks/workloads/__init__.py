"""What is compared. Sides are built apart, so that a fresh process can measure one alone."""

from benchmarks.workloads import evaluation, gnn, guard, llama, operations, prefixes, programs

WORKLOADS = (
    llama.WORKLOADS | prefixes.WORKLOADS | operations.WORKLOADS | guard.WORKLOADS | gnn.WORKLOADS | evaluation.WORKLOADS
) | programs.WORKLOADS
