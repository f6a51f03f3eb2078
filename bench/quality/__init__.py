"""Accuracy of estimates, rankings, advice and drift alarms against known answers."""
