"""What people are shown of the state: the records of workloads, nodes and queues, and events in words."""
