"""What all jobs share: their life cycle, options, reports, child processes and threads."""
