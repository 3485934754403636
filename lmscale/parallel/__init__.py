"""Hardware, the device mesh, sharding rules and multi-host start-up."""
