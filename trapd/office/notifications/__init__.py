"""Sends alerts and the morning report to people, through Apprise."""
