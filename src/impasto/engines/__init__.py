"""Private, but for `select_profile`. Shape profiles, the engines tuned for them, their store and the choice of one."""
