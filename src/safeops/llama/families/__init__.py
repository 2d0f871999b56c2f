"""What is declared about models and their parts, apart from the logic that uses it."""
