"""What a client does in the algorithms of `tff.learning`. The driver traces all of it."""
