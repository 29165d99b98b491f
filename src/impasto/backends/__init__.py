"""Private. The devices. Each back end is imported only when it is opened."""
