"""Loop nests, their schedules, and the lowering that turns the two into a program."""
