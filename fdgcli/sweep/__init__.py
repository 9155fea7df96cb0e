"""Plans, launches and reports the runs of a table."""
