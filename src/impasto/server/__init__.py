"""The HTTP server. Private: only its routes are public.

The guard finds each request's `User`. A route turns its body into a `ParsedRequest`, which the `RequestValidator`
checks and makes a `Task`. That becomes a `ServerJob`, which the `JobRegistry` runs: it waits its turn in the
`FairQueue`, and then goes to the `DevicePool`, where a `Worker` for each device runs it. Jobs differ only in whether a
client waits for them, and in whether the `JobStore` keeps them.
"""
