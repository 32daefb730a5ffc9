"""report.html and errors.csv: where a model is wrong, for a browser and for a spreadsheet."""
