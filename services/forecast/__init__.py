"""When waiting work is expected to start, found by playing the real core forward on expected run times."""
