"""The operations: functions that return result records and never print."""
