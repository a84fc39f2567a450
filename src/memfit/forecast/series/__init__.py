"""From a table's rows to time series: their numbers, their times, and the times that follow."""
