"""Night and season reports as spreadsheets, and the text of alerts. Callers supply the data."""
