"""The /sdapi/v1 routes of the AUTOMATIC1111 web UI. Private."""
