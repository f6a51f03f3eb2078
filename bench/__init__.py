"""Speed, quality and memory targets. docs/performance.md has the commands and the figures."""
