"""Loading for inference engines. Only the modules named after an engine know of one."""
