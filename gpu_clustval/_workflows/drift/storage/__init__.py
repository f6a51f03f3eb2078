"""Reading and writing a monitor's file."""
