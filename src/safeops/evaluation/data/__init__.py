"""From a user's row to its checked prompt, its sequence for the loss, and its reference."""
