"""What the passes ask about a program. Nothing here changes one."""
