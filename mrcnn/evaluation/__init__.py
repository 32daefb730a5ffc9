"""Scoring detections against labels: AP, confusion, the kinds of error, and the report. Start at `scoring.score`."""
