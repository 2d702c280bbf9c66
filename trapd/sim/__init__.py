"""Simulated stations. They expose the same interfaces as real hardware: a Modbus port and a camera URL."""
