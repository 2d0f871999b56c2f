"""The activation budget: what layers cost, what fits, and running them so."""
