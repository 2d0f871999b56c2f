"""What is compared. A workload maps each side to a builder, and a builder returns the step to time.

A step returns what the sides must agree on. Sides are built apart, so that a fresh process can measure one
alone. A builder that lacks a package or a data set skips its side.
"""

from benchmarks.workloads import evaluation, gnn, llama, operations

WORKLOADS = operations.WORKLOADS | llama.WORKLOADS | gnn.WORKLOADS | evaluation.WORKLOADS
