"""The suites. Each module has `measure(options)`, which returns JSON, and `report(result)`: Markdown."""
