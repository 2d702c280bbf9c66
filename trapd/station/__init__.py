"""The station daemon. `app` wires it together and starts its threads."""
