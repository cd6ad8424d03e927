"""The scheduling cycle: which waiting work is woken, in what order it is tried, and what is done with the verdict."""
