"""The verbs. Each takes the same four steps: footprint, plan, run, receipt."""
