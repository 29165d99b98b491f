"""The HTTP server. Private: only its routes are public.

A route turns its body into a `ParsedRequest`, which the `RequestValidator` checks and makes a `Task`. The `JobRegistry`
limits and tracks the tasks, and hands each to the `DevicePool`, where a `Worker` for each device runs them.
"""
