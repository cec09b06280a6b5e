"""Where rows come from, the views that select and prepare them, and the state of clients."""
