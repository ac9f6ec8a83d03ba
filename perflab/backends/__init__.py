"""What it takes to run code on a device."""
