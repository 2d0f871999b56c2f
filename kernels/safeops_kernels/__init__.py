"""Kernels and their launchers, one operation a file. Private: `safeops` checks the arguments first."""
