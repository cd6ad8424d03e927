"""Whether one workload can start now: its quota, its flavors, its victims, and the reservations in its way."""
