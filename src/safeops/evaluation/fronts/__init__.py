"""What users call: each front reads its rows and hands them to the one runner."""
