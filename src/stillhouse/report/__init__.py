"""The report stage: model comparisons, the deployment recommendation, per-image tables and the HTML page."""
