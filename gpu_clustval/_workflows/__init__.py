"""From a score to a decision: report, compare, choose k, and watch for drift."""
