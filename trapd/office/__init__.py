"""The office daemon and its tools. The office is an ordinary client of the stations' broker."""
