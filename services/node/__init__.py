"""A node's protocol as a pure state machine, which both the node worker and the simulator drive."""
