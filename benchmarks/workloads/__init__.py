"""What is compared. Sides are built apart, so that a fresh process can measure one alone."""

from benchmarks.workloads import evaluation, gnn, llama, operations

WORKLOADS = llama.WORKLOADS | operations.WORKLOADS | gnn.WORKLOADS | evaluation.WORKLOADS
