"""Putting the patch on a model and taking it off, and the survey of a model."""
