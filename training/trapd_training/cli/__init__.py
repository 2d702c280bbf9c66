"""The `trapd-train` command. Commands that do not need torch are in modules that do not import it."""
