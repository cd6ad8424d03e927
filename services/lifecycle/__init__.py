"""What follows from each fact, and how work is started, stopped, tried again and ended."""
