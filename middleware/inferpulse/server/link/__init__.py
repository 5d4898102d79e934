"""A worker's link to its companion: facts go out, and answers and events come back."""
