"""The HTTP server. Private: only its routes are public.

route -> Wish -> Clerk (checks it) -> Task -> Jobs (bounds and follows it) -> Pool -> Worker (one per device)
"""
