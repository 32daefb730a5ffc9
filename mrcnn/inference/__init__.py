"""Model and its engine, and what is built on them: tiles, detection jobs, scoring, tracking and export."""
