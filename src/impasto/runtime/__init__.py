"""Private. Plans stages, binds them to a device and counts their memory. It knows no model."""
