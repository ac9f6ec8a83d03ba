"""A user's own operation: its candidates are checked, timed, modelled, dispatched and exported."""
