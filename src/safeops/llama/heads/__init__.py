"""The loss rule, and what each kind of head is given."""
