"""Share a team's machines and GPUs fairly."""
