"""What lends: making connections, queueing borrowers, and taking connections back."""
