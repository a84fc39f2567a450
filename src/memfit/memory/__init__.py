"""Sizes, limits, the meter, footprints, the planner and receipts. Nothing here knows a job."""
