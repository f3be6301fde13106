"""Passes that decide which thread, register or shared address holds each element."""
