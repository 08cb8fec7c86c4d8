"""The CPU back end: its schedules, its C++ and its thread pool."""
