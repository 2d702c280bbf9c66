"""The station's storage: its SQLite database, journal, backups and frame images. All station SQL is here."""
