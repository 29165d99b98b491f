"""Private: noise, noise schedules and samplers. Nothing here knows a device."""
