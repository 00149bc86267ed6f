"""From Python source to typed IR: the syntax, and what operators and built-ins mean."""
