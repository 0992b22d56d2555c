"""Inspects a table for `nntcli init`. `roles.table_task` is the entry point."""
