"""What every engine adapter shares: scales for a rank, counters, and the status snapshot."""
