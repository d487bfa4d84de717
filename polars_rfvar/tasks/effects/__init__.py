"""Treatment effects: the task, and the doubly robust scores and what is made of them."""
