"""The management of many stations from the office: models, desired states and deployments."""
