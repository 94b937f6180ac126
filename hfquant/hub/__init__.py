"""The Hub: fetching a source, publishing a folder, and keeping many in sync."""
