"""What every stage shares: dtypes, sizes, operators, targets, settings and errors."""
