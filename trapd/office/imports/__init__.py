"""Imports past and manual counts from the tables that county offices keep."""
