"""The `trapd` command line: argument parsing and printing.

Invoking a command imports only its own module, so modules are split by the libraries that they load.
"""
