"""What a trainer needs from the patch: one file for each library."""
