"""Batches under a budget, shared between ranks, and recorded in a folder as they finish."""
