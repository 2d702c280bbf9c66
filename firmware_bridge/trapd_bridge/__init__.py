"""The rig driver: Delta addressing, a Modbus client, the PLC program, and a mock PLC that runs it."""
