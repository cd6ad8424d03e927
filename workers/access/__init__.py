"""How any process, worker or client, finds a cluster and reads or shares what it holds."""
