"""From the flags and files that describe jobs to the events that submit them."""
