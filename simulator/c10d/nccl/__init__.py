"""ProcessGroupNCCL and its watchdog. May import `gloo`, and what that may."""
