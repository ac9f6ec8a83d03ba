"""Why a user's function is slow, and what each remedy gains."""
