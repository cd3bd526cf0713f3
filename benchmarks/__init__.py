"""Speed, as ratios to peers in the same run. docs/performance.md has the commands."""
