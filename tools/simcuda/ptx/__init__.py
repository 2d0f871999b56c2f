"""Runs PTX on the CPU.

`parse` reads a kernel. `instructions` says in C what each kind of instruction does to a warp's 32 lanes, and `build`
compiles each kind once. `kernel` lays the instructions out for runtime.c, which steps the warps through them.
"""
