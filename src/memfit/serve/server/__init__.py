"""The server's own process: plans, pools, queues and routes. It imports no model and no numpy."""
